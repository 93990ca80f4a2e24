"""The records of the metrics family, and the pure functions that judge them."""
