"""What lets a script for a cluster of GPUs run here, and leave no trace. Each part patches a child process for good."""
