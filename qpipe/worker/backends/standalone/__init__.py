from qpipe.worker.backends.standalone.lowering import Standalone

__all__ = ["Standalone"]
