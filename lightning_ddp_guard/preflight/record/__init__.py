"""What one run leaves behind, and the code inside a child process that records or replays it."""
