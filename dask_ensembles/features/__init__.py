"""Profile columns into a schema, and map values to bins."""
