"""Ethos-U55, U65 and U85."""

from qpipe.worker.backends.ethos_u.lowering import EthosU

__all__ = ["EthosU"]
