"""Reads and rewrite the bytes of a .pte."""
