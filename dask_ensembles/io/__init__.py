"""Read any input as Arrow record batches, and write output files atomically."""
