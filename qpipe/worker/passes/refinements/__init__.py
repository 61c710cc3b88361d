"""Holds the passes that only gain precision."""
