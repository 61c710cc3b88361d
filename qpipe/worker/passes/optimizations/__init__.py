"""Passes that make a right program cheaper."""
