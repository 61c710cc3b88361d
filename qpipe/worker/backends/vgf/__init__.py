from qpipe.worker.backends.vgf.lowering import Vgf

__all__ = ["Vgf"]
