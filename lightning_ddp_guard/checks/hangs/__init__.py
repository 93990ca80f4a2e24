"""Uneven data, deadlocks, and ranks that stall or die."""
