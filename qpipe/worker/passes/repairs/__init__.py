"""Passes without which a program would be wrong."""
