"""Reads the user's samples, one at a time."""
