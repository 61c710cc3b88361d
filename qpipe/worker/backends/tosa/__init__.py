from qpipe.worker.backends.tosa.lowering import Tosa

__all__ = ["Tosa"]
