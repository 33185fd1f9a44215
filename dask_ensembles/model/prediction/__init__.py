"""Predict for tables in memory, for files and for Dask collections."""
