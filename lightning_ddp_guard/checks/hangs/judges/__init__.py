"""Most of these read statuses, on a watchdog, since ranks that hang cannot send records."""
