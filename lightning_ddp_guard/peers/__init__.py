"""The other ranks: rounds over the store, heartbeats, and the watchdog."""
