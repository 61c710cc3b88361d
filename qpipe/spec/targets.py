"""Lets plugins import `Target` from here too."""

from qpipe.targets import Target

__all__ = ["Target"]
