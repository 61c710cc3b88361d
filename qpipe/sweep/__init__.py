"""Builds many variants of a spec, and finds the best."""
