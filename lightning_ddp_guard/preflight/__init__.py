"""Do N ranks compute what one process would? Record a few steps on the ranks, replay them, compare."""
