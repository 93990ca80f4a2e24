"""Rates, schedules and accumulation against the global batch."""
