"""TOSA, and what Ethos-U and VGF share with it."""

from qpipe.worker.backends.tosa.lowering import Tosa

__all__ = ["Tosa"]
