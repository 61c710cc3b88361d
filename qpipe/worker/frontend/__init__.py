"""Loads what the user brings: models, weights and data."""
