"""Fitted models: trees as flat arrays, aggregators, prediction, model files and exports."""
