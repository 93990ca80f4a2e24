"""Drivers: each turns a framework's loop into a `Job` and its events. Only here is a framework imported."""
