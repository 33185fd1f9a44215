"""Grow one round's trees, level by level, from integer histograms."""
