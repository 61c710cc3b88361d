"""Holds the passes that rewrite an operator into what the target has."""
