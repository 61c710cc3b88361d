from qpipe.worker.backends.ethos_u.lowering import EthosU

__all__ = ["EthosU"]
