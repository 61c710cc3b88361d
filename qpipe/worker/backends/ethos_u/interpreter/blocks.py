"""Cuts an operation into the pieces in which the NPU does it.

The NPU makes the output in blocks, by depth, then width, then height. A block is one job, unless it sums over the
input's channels: then it is a job for each slice of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap, Shape
from qpipe.worker.backends.ethos_u.interpreter.footprints import Box, whole

Reach = Callable[[Box], Sequence[Box]]
"""A reach gives, for a block of the output, what each of its jobs reads of an operand."""


@dataclass(frozen=True)
class Operand:
    name: str
    place: FeatureMap
    reach: Reach | None = None
    """It is None if any job may read all of the operand."""

    def read_for(self, block: Box) -> Sequence[Box]:
        return self.reach(block) if self.reach else [whole(self.place)]


def pointwise(shape: Shape) -> Reach:
    """Returns the reach of an operand whose axes are the output's, or are broadcast."""

    def reach(block: Box) -> list[Box]:
        rows, columns, channels = (axis if size > 1 else range(1) for axis, size in zip(block, shape, strict=True))
        return [(rows, columns, channels)]

    return reach


@dataclass(frozen=True)
class Blocks:
    shape: Shape
    """This is the output's shape before it is reversed or transposed."""
    block: Shape
    blockdep: int
    """Job i may start while the last `blockdep - i` blocks of the operation before are still to be written."""

    @property
    def _counts(self) -> list[int]:
        return [math.ceil(size / step) for size, step in zip(self.shape, self.block, strict=True)]

    def __len__(self) -> int:
        return math.prod(self._counts)

    def __iter__(self) -> Iterator[Box]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Box:
        _, across, deep = self._counts
        position, z = divmod(range(len(self))[index], deep)
        rows, columns, channels = (
            range(size)[at * step : (at + 1) * step]
            for at, step, size in zip((*divmod(position, across), z), self.block, self.shape, strict=True)
        )
        return rows, columns, channels


@dataclass(frozen=True)
class Destination:
    """A destination is where an output goes. The U85 can reverse one of its axes on the way, and then transpose it."""

    place: FeatureMap
    axes: tuple[int, ...] = (0, 1, 2)
    reversed_axis: int | None = None

    def written_for(self, block: Box) -> Box:
        def moved(axis: int, size: int) -> range:
            part = block[axis]
            return range(size - part.stop, size - part.start) if axis == self.reversed_axis else part

        rows, columns, channels = map(moved, self.axes, self.place.shape)
        return rows, columns, channels
