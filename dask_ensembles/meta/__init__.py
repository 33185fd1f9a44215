"""Train ensembles of other estimators."""
