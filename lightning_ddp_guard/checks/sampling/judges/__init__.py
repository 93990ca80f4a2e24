"""The records of the sampling family, and the pure functions that judge them."""
