"""BatchNorm on small local batches."""
