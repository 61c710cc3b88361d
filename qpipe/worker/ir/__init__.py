"""Holds the tools that read, rewrite, run and verify FX graphs."""
