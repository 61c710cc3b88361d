"""Holds the passes that make a correct program cheaper."""
