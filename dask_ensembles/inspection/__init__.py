"""Evaluate and explain a fitted model."""
