"""Plans each kind of operation in its own module, which reads the registers once and returns a function."""

from collections.abc import Callable
from dataclasses import dataclass

from qpipe.worker.backends.ethos_u.interpreter.blocks import Blocks, Destination, Operand
from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine

Computation = Callable[[Machine], Array]
"""A computation gives `[batch, height, width, depth]`."""


@dataclass(frozen=True, eq=False)
class Operation:
    command: Command
    mode: str | None
    run: Callable[[Machine], Array | None]
    """It returns the result, unless that stays in the accumulators."""
    reads: tuple[Operand, ...]
    destination: Destination | None
    blocks: Blocks | None = None
    """A DMA has no blocks."""
    is_chained: bool = False
    """If so, its result goes straight to the next operation, as on the U85."""
    spoils: FeatureMap | None = None
    """It spoils the tables if its accumulators take their place."""
    encoded: tuple[bytes, ...] = ()
    """These are its weights and scales."""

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
