"""Describes where the elements of a tensor lie. Most operators that move data only change that, and copy nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qpipe.worker.backends.tosa.graph import Array, numpy_type


@dataclass(frozen=True, eq=False)
class Buffer:
    """Holds a tensor densely, in the arena or, if it has values, in flash."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    values: Array | None = None
    alignment: int = 1
    """A constant lies on a multiple of this, or of the size of its elements."""

    @property
    def is_constant(self) -> bool:
        return self.values is not None

    @property
    def element_bytes(self) -> int:
        return numpy_type(self.dtype).itemsize

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True)
class View:
    """Addresses a buffer by strides, as NumPy does. They count elements, and are 0 on an axis of size 1."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        return cls(buffer, buffer.shape, _dense(buffer.shape))

    @classmethod
    def constant(cls, name: str, dtype: str, values: Array) -> Self:
        return cls.of(Buffer(name, dtype, values.shape, values.astype(numpy_type(dtype)).ravel()))

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def is_dense(self) -> bool:
        return self.strides == _dense(self.shape)

    @property
    def is_whole(self) -> bool:
        """Tells whether it has all of its buffer, in the same order."""
        return self.is_dense and math.prod(self.shape) == math.prod(self.buffer.shape)

    @property
    def scalar(self) -> int | float | None:
        """Gives the value of a constant that is the same everywhere."""
        if self.buffer.values is None or any(self.strides):
            return None
        value: int | float = self.buffer.values[self.offset].item()
        return value

    def values(self) -> Array:
        assert self.buffer.values is not None
        strides = [stride * self.buffer.element_bytes for stride in self.strides]
        return np.lib.stride_tricks.as_strided(self.buffer.values[self.offset :], self.shape, strides)

    def transposed(self, order: Sequence[int]) -> Self:
        return self._with([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def sliced(self, start: Sequence[int], shape: Sequence[int]) -> Self:
        return self._with(shape, self.strides, sum(x * stride for x, stride in zip(start, self.strides, strict=True)))

    def reversed(self, axis: int) -> Self:
        strides = [-stride if at == axis else stride for at, stride in enumerate(self.strides)]
        return self._with(self.shape, strides, (self.shape[axis] - 1) * self.strides[axis])

    def broadcast(self, shape: Sequence[int]) -> Self:
        return self._with(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """Gives None if no strides describe the result, as when transposed axes are merged."""
        runs, strides = _runs(self.shape, self.strides), list[int]()
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.insert(0, stride)
            left, stride = left // size, stride * size
        return self._with(shape, strides)

    def _with(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Self:
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return replace(self, shape=tuple(shape), strides=strides, offset=self.offset + shift)


def coalesced(shape: Sequence[int], views: Sequence[View]) -> tuple[int, ...]:
    """Gives the fewest loops that walk `shape`, which is how the shape of each view begins."""
    sizes: list[int] = []
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for before, axis in zip([None, *axes], axes, strict=False):
        if before is not None and all(x.strides[before] == x.strides[axis] * shape[axis] for x in views):
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
    return tuple(sizes) or (1,)


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))


def _runs(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Merges the axes that one stride walks, and gives the size and the stride of each result."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    return runs
