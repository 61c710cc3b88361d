"""Measurements of graphs and of programs."""
