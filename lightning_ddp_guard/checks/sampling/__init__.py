"""Which samples reach which rank, and in which order."""
