"""Where plugins have always found `Target`."""

from qpipe.targets import Target

__all__ = ["Target"]
