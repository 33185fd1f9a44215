"""Metric accumulators, and the registry that `scoring` and `evaluate` share."""
