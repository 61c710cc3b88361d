"""Presents facts and documents to people, with one module for each view."""
