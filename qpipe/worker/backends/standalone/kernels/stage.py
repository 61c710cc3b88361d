"""Defines a stage, which is one way to compute a call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qpipe.worker.backends.standalone.device.cpus import CPUS
from qpipe.worker.backends.standalone.device.cycles import COSTS, CycleCosts
from qpipe.worker.backends.standalone.kernels.writer import KernelUse
from qpipe.worker.backends.standalone.schedule import Call
from qpipe.worker.backends.standalone.views import Buffer
from qpipe.worker.backends.tosa.graph import Array

OVERREAD = 16
"""A kernel may load fewer than so many bytes beyond an operand or its scratch. It ignores their values."""


@dataclass(frozen=True)
class CoreModel:
    name: str
    isa: str

    @property
    def costs(self) -> CycleCosts:
        return COSTS[self.name]

    @property
    def dialect(self) -> str:
        """Names the assembly that it runs. The arithmetic of the smallest cores reaches only eight registers."""
        is_small = self.name in ("cortex-m0", "cortex-m0plus", "cortex-m23")
        return self.isa if self.isa != "scalar" else "thumb1" if is_small else "thumb2"

    @property
    def has_fpu(self) -> bool:
        return CPUS[self.name].fpu is not None

    @property
    def byte_copy(self) -> float:
        """Gives about the cycles that copying a byte takes."""
        return 0.25 if self.isa == "mve" else 1


@dataclass(frozen=True)
class RowAccess:
    """Says which rows of its operands a stage reads for each of its own `rows`."""

    rows: int
    pitches: Mapping[Buffer, int]
    """It walks these operands, and its result, in rows of so many bytes. It needs all of any other buffer."""
    stride: int = 1
    pad: int = 0
    reach: int = 1
    is_narrow: bool = False
    """A row is one pixel, so it pays to compute several at once."""

    def first_read(self, rows: Array) -> Array:
        return np.maximum(rows * self.stride - self.pad, 0)


@dataclass(frozen=True)
class Overlay:
    """Describes scratch that lies at the start of the arena, with a slot for each operand and each result.

    A buffer lies exactly in its slot if it can, and is otherwise copied.
    """

    size: int
    inputs: list[tuple[Buffer, int]]
    outputs: list[tuple[Buffer, int]]


class KernelStage(ABC):
    """A stage runs whole or, if it has `row_access`, by rows.

    Its kernel then takes the rows from `first` to `end`, and each pointer that it walks is to the first row it needs.
    """

    def __init__(self, call: Call, core: CoreModel) -> None:
        self.call, self.core = call, core

    @property
    @abstractmethod
    def row_access(self) -> RowAccess | None: ...

    @property
    @abstractmethod
    def leads(self) -> Mapping[Buffer, int]:
        """Run whole, its result may overlap each of these operands, if it starts at least so many bytes before it."""

    @property
    def overlay(self) -> Overlay | None:
        return None

    @property
    def overreads(self) -> bool:
        return False

    @property
    def follows(self) -> bool:
        """Tells whether it does so little for each element that it is fused into its producer to save RAM."""
        return False

    def scratch_bytes(self, *, by_rows: bool) -> int:
        return 0

    @abstractmethod
    def cycles(self, rows_at_once: int | None = None) -> float:
        """Estimates the cycles for all of its result."""

    @abstractmethod
    def write(self, name: str, *, by_rows: bool) -> KernelUse: ...
