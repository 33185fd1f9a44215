"""Fit ordered target statistics for high-cardinality categorical features."""
