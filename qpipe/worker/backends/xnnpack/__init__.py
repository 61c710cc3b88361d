"""XNNPACK, for application cores."""

from qpipe.worker.backends.xnnpack.lowering import Xnnpack

__all__ = ["Xnnpack"]
