"""Builds for Ethos-U55, U65 and U85. `EthosU` loads on first use: Vela's programs and the interpreter need no torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qpipe.worker.backends.ethos_u.lowering import EthosU

__all__ = ["EthosU"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from qpipe.worker.backends.ethos_u.lowering import EthosU

    return EthosU
