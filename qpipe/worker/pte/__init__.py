"""Reads and rewrites the bytes of a .pte."""
