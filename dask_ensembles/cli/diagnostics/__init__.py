"""Checks of a cluster's software versions, data access, memory and scratch space."""
