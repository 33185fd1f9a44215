"""Grow one tree of a forest from its sample."""
