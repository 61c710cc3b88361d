"""Defines a micro-kernel, and the stream of constants that it reads from start to end for each tile of pixels.

The stream has a record for each group of output channels: their biases, their weights in the order of use, and their
multipliers and shifts. The record ends with the distance to the next group, or with 0. If the groups do not divide the
channels, the last one steps back and computes some again.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe.worker.backends.standalone.kernels import writer
from qpipe.worker.backends.standalone.kernels.stage import CoreModel
from qpipe.worker.backends.standalone.kernels.windows import assembly
from qpipe.worker.backends.standalone.kernels.windows.layer import WindowLayer
from qpipe.worker.backends.standalone.kernels.windows.requantization import Requantization
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelWriter
from qpipe.worker.backends.tosa.graph import Array


@dataclass(frozen=True, eq=False)
class Microkernel(ABC):
    layer: WindowLayer
    core: CoreModel
    pixels: int
    channels: int
    """A tile has so many pixels and output channels."""

    @functools.cached_property
    def groups(self) -> Array:
        """Lists the channels of each group. A layer with fewer than one group repeats its last."""
        count = self.layer.output_channels
        starts = np.minimum(np.arange(0, count, self.channels), max(count - self.channels, 0))
        return np.asarray(np.minimum(starts[:, None] + np.arange(self.channels), count - 1))

    @functools.cached_property
    def requantization(self) -> Requantization:
        """Describes the sums of each group, as this micro-kernel forms them."""
        assert self.layer.requantization
        return self.layer.requantization.of(self.groups)

    @property
    def is_exact(self) -> bool:
        """Tells whether its preconditions hold for every input of the layer."""
        return self.requantization.fits

    @property
    def panel_bytes(self) -> int:
        """It copies the windows of a tile to so much scratch, before it writes any result."""
        return 0

    @property
    @abstractmethod
    def overreads(self) -> bool: ...

    @property
    @abstractmethod
    def constants(self) -> dict[str, Array]:
        """Gives the words that its statements read, by their names there."""

    @abstractmethod
    def cycles(self, pixels: int) -> float:
        """Estimates the cycles for a run of pixels."""

    @abstractmethod
    def statements(self, kernel: KernelWriter, counts: Collection[int], steps: tuple[int, int]) -> str:
        """Spells C that computes `pixels` pixels, from `window` on, and moves `output` past them.

        That number is one of `counts`. `steps` lead from a tap of a window to the next, along y and along x.
        """

    def _records(self, bias: Array, weights: Array, multipliers: Array) -> Array:
        """Lays out the stream. The first axis of each array is the group, and `weights` are bytes."""
        count, scale = len(self.groups), self.requantization
        advances, shifts = np.diff(self.groups[:, :1], axis=0, append=self.groups[-1:, :1]), scale.high_shifts
        if self.core.isa == "mve":
            # Of n vectors, the first has the channels 0, n, 2n and 3n, as the widening multiplies leave them.
            bias, multipliers, shifts = (x.reshape(count, 4, -1).swapaxes(1, 2) for x in (bias, multipliers, shifts))
            vectors = np.concatenate([multipliers, as_words(-shifts)], 2).reshape(count, -1)
            ends = np.concatenate([vectors, advances << 16 | scale.zero & 0xFFFF], 1)
        else:
            shifts = shifts.reshape(count, -1, 2) - 1
            control = shifts[..., 0] | shifts[..., 1] << 8 | advances << 16 | (2 * scale.zero + 1) << 23
            ends = np.concatenate([multipliers.reshape(count, -1, 2), control[..., None]], 2).reshape(count, -1)
        return np.concatenate([bias.reshape(count, -1), as_words(weights.reshape(count, -1)), ends], 1)

    def _values(self, **own: Any) -> dict[str, Any]:
        layer, scale = self.layer, self.requantization
        common = {
            "isa": self.core.isa,
            "dialect": self.core.dialect,
            "channels": self.channels,
            "stored": min(self.channels, layer.output_channels),
            "In": C_TYPES[layer.source.dtype],
            "Out": C_TYPES[layer.destination.dtype],
            "input_size": layer.input_size,
            "output_size": layer.output_size,
            "keeps_sums": scale.keeps_sums,
            "lift": scale.lift,
            "dropped": [0, 0],  # the bits that an even and an odd channel's sums lose before that
            "rounds_twice": scale.rounds_twice,
            "gives_negatives": scale.low < scale.zero,
            "low": scale.low,
            "high": scale.high,
        }
        return common | own

    def _assembly(self, stem: str, values: dict[str, Any]) -> str:
        return writer.render(f"windows/{stem}_{self.core.dialect}.s", **values)

    def _routine(self, kernel: KernelWriter, stem: str, values: dict[str, Any]) -> str:
        """Adds the micro-kernel to a program, and gives its name."""
        text = writer.render(f"windows/{stem}.c", **values, assembly=assembly.quoted(self._assembly(stem, values)))
        return kernel.routine(stem, text)


def as_words(values: Array) -> Array:
    """Packs each four bytes along the last axis."""
    return np.ascontiguousarray(values.astype(np.int8)).view(np.int32).astype(np.int64)
