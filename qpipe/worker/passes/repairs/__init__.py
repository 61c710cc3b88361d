"""Holds the passes without which a program would be wrong."""
