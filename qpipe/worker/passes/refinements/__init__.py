"""Passes that only gain precision."""
