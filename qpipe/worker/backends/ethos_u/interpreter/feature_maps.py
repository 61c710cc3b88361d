"""Locates a tensor's elements: in up to four tiles, each with free strides or in bricks of 16 channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine, Regions
from qpipe.worker.backends.ethos_u.interpreter.registers import Registers

Shape = tuple[int, int, int]
"""A shape is height, width and depth."""

BRICK = 16
_MOST_ELEMENTS = 1 << 27


def require_sane(*sizes: int) -> None:
    """Limits the work, since with strides of zero a damaged stream can ask for any amount within its regions."""
    if not (min(sizes) > 0 and math.prod(sizes) <= _MOST_ELEMENTS):
        raise StreamError(f"works on {' x '.join(map(str, sizes))} elements")


@dataclass(frozen=True)
class Piece:
    """A piece is a box of the tensor that one strided view reaches."""

    box: tuple[slice, slice, slice]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def span(self, element_bytes: int) -> tuple[int, int]:
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        before, after = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
        return self.offset + before, self.offset + after + element_bytes


@dataclass(frozen=True)
class FeatureMap:
    region: int
    dtype: np.dtype[Any]
    shape: Shape
    pieces: tuple[Piece, ...]

    @classmethod
    def strided(cls, region: int, offset: int, shape: Shape, strides: tuple[int, int], dtype: str = "u1") -> Self:
        """Describes rows of contiguous elements."""
        require_sane(*shape)
        whole = Piece((slice(None),) * 3, offset, shape, (*strides, np.dtype(dtype).itemsize))
        return cls(region, np.dtype(dtype), shape, (whole,))

    @classmethod
    def contiguous(cls, region: int, offset: int, count: int, dtype: str = "u1") -> Self:
        return cls.strided(region, offset, (1, 1, count), (0, 0), dtype)

    @classmethod
    def from_registers(cls, registers: Registers, name: str, shape: Shape) -> Self:
        """Reads the layout of IFM, IFM2 or OFM."""
        require_sane(*shape)
        dtype = element_type(registers, name)
        pieces = (
            piece
            for tile, rows, columns in _tiles(registers, name, shape)
            for piece in _pieces(registers, name, tile, rows, columns, shape[2], dtype.itemsize)
        )
        return cls(registers[f"{name}_REGION"].bits(0, 3), dtype, shape, tuple(pieces))

    def claimed(self, regions: Regions, *, writes: bool = False) -> Self:
        for piece in self.pieces:
            regions.claim(self.region, *piece.span(self.dtype.itemsize), writes=writes)
        return self

    @cached_property
    def span(self) -> tuple[int, int]:
        starts, ends = zip(*(piece.span(self.dtype.itemsize) for piece in self.pieces), strict=True)
        return min(starts), max(ends)

    def is_near(self, other: "FeatureMap") -> bool:
        """Tells whether their spans overlap. Strides leave gaps, so they may still have no byte in common."""
        return self.region == other.region and self.span[0] < other.span[1] and other.span[0] < self.span[1]

    def _view(self, machine: Machine, piece: Piece) -> Array:
        return machine.view(self.region, piece.offset, piece.shape, piece.strides, self.dtype)

    def read(self, machine: Machine) -> Array:
        values = np.empty((len(machine.memory[self.region]), *self.shape), self.dtype)
        for piece in self.pieces:
            box = values[:, *piece.box]
            box[...] = self._view(machine, piece).reshape(box.shape)
        return values

    def write(self, machine: Machine, values: Array) -> None:
        for piece in self.pieces:
            self._view(machine, piece)[...] = values[:, *piece.box].reshape(len(values), *piece.shape)


def element_type(registers: Registers, name: str) -> np.dtype[Any]:
    precision = registers[f"{name}_PRECISION"]
    size = 1 << precision.bits(1 if name == "OFM" else 2, 2)
    return np.dtype(f"<{'i' if precision.bits(0) else 'u'}{size}")


def _tiles(registers: Registers, name: str, shape: Shape) -> Iterator[tuple[int, range, range]]:
    """Tiles 0 and 1 lie side by side, above 2 and 3. A cascade's rolling buffer wraps from tile 0 to tile 2."""
    height, width, _ = shape
    split = min(registers.size(f"{name}_WIDTH0"), width)
    for side, columns in enumerate((range(split), range(split, width))):
        upper = min(registers.size(f"{name}_HEIGHT{side}"), height)
        for tile, rows in ((side, range(upper)), (side + 2, range(upper, height))):
            if rows and columns:
                yield tile, rows, columns


def _pieces(
    registers: Registers, name: str, tile: int, rows: range, columns: range, depth: int, size: int
) -> Iterator[Piece]:
    base = registers.address(f"{name}_BASE{tile}")
    stride_y, stride_x, stride_c = (registers.address(f"{name}_STRIDE_{axis}") for axis in "YXC")
    area, extent = (slice(rows.start, rows.stop), slice(columns.start, columns.stop)), (len(rows), len(columns))
    layout = registers[f"{name}_PRECISION"].bits(6, 2)
    if layout == 0:
        yield Piece((*area, slice(depth)), base, (*extent, depth), (stride_y, stride_x, size))
        return
    if layout > 1:
        raise StreamError(f"has the layout {layout} for its {name}, which the interpreter does not know")
    if base % 16 or (stride_x != BRICK * size and len(columns) > 1):
        raise StreamError(f"has its {name} in bricks, at {base:,} and {stride_x} bytes apart, which no brick can be")
    bricks, rest = divmod(depth, BRICK)
    if bricks:
        box = (*area, slice(depth - rest))
        yield Piece(box, base, (*extent, bricks, BRICK), (stride_y, stride_x, stride_c, size))
    if rest:
        box = (*area, slice(depth - rest, depth))
        yield Piece(box, base + bricks * stride_c, (*extent, rest), (stride_y, stride_x, size))
