"""Whether the ranks are still copies of each other."""
