"""Learning rates, lengths and gradient noise, against the number of ranks."""
