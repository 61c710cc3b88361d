from qpipe.worker.backends.xnnpack.lowering import Xnnpack

__all__ = ["Xnnpack"]
