"""What is logged, and what acts on it."""
