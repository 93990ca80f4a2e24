"""When to look, how ranks compare what they saw, and how a job is stopped."""
