"""One digest a rank first, and tables from a few ranks only after the digests differ."""
