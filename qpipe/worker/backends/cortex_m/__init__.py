from qpipe.worker.backends.cortex_m.lowering import CortexM

__all__ = ["CortexM"]
