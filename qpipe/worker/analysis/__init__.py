"""Measures graphs and programs."""
