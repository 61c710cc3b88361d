"""Runs Vela, compares its streams with their graphs, and rewrites the graphs that it gets wrong."""
