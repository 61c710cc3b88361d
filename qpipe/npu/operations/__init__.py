"""One module for each kind of operation. Each reads the registers once, and gives back a function of the machine."""

from collections.abc import Callable
from dataclasses import dataclass

from qpipe.npu.commands import Command
from qpipe.npu.feature_maps import FeatureMap
from qpipe.npu.memory import Array, Machine

Computation = Callable[[Machine], Array]
"""Gives `[batch, height, width, depth]`."""


@dataclass(frozen=True)
class Operation:
    command: Command
    mode: str | None
    run: Callable[[Machine], Array | None]
    """Gives its result, unless that stays in the accumulators."""
    reads: tuple[FeatureMap, ...]
    writes: FeatureMap | None
    encoded: tuple[bytes, ...] = ()
    """Its weights and scales."""

    def __str__(self) -> str:
        mode = f" {self.mode}" if self.mode else ""
        return f"{self.command.name}{mode} at offset {self.command.offset:#x}"
