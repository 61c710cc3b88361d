"""One module for each kind of operation. Each reads the registers once, and gives back a function of the machine."""

from collections.abc import Callable
from dataclasses import dataclass

from qpipe.worker.backends.ethos_u.interpreter.blocks import Blocks, Destination, Operand
from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine

Computation = Callable[[Machine], Array]
"""Gives `[batch, height, width, depth]`."""


@dataclass(frozen=True, eq=False)
class Operation:
    command: Command
    mode: str | None
    run: Callable[[Machine], Array | None]
    """Gives its result, unless that stays in the accumulators."""
    reads: tuple[Operand, ...]
    destination: Destination | None
    blocks: Blocks | None = None
    """None for a DMA."""
    is_chained: bool = False
    """Whether its result goes straight to the next operation, on the U85."""
    spoils: FeatureMap | None = None
    """The tables, if its accumulators take their place."""
    encoded: tuple[bytes, ...] = ()
    """Its weights and scales."""

    @property
    def is_dma(self) -> bool:
        return self.blocks is None

    @property
    def writes(self) -> FeatureMap | None:
        return self.destination.place if self.destination else None

    @property
    def changes(self) -> list[FeatureMap]:
        return [place for place in (self.writes, self.spoils) if place]

    def __str__(self) -> str:
        mode = f" {self.mode}" if self.mode else ""
        return f"{self.command.name}{mode} at offset {self.command.offset:#x}"
