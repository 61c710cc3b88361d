"""Finds the bytes that a box of a tensor takes up, as runs of addresses."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.feature_maps import BRICK, FeatureMap, Piece
from qpipe.worker.backends.ethos_u.interpreter.memory import Array

Box = tuple[range, range, range]
"""A box is rows, columns and channels."""


@dataclass(frozen=True, eq=False)
class Footprint:
    region: int
    starts: Array
    ends: Array

    @classmethod
    def of(cls, place: FeatureMap, box: Box | None = None) -> Self:
        """The box may reach past the tensor, as a window does into its padding."""
        runs = [_runs(place, piece, box or whole(place)) for piece in place.pieces]
        starts, ends = map(np.concatenate, zip(*runs, strict=True))
        return cls(place.region, starts, ends)

    @cached_property
    def _ordered(self) -> tuple[Array, Array]:
        """Sorts the starts, and gives for each position how far the runs before it reach."""
        order = np.argsort(self.starts)
        return self.starts[order], np.maximum.accumulate(np.append(0, self.ends[order]))

    def meets(self, other: "Footprint") -> bool:
        starts, reach = self._ordered
        return self.region == other.region and bool((reach[np.searchsorted(starts, other.ends)] > other.starts).any())

    def addresses(self) -> Array:
        lengths = self.ends - self.starts
        addresses: Array = np.repeat(self.ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        return addresses


def whole(place: FeatureMap) -> Box:
    rows, columns, channels = map(range, place.shape)
    return rows, columns, channels


def share_bytes(first: FeatureMap, second: FeatureMap) -> bool:
    return first.is_near(second) and Footprint.of(first).meets(Footprint.of(second))


def _runs(place: FeatureMap, piece: Piece, box: Box) -> tuple[Array, Array]:
    """Gives a run for each position of the box that is in the piece, or in bricks one for each brick there."""
    rows, columns, channels = (
        _within(range(size)[own], wanted) for size, own, wanted in zip(place.shape, piece.box, box, strict=True)
    )
    if not (rows and columns and channels):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    stride_y, stride_x, *strides = piece.strides
    size = place.dtype.itemsize
    if len(strides) == 1:
        first, last = np.array([channels.start * size]), np.array([channels.stop * size])
    else:
        bricks = np.arange(channels.start // BRICK, (channels.stop - 1) // BRICK + 1)
        first, last = (
            bricks * strides[0] + (channel - bricks * BRICK).clip(0, BRICK) * size
            for channel in (channels.start, channels.stop)
        )
    ys, xs = np.arange(rows.start, rows.stop), np.arange(columns.start, columns.stop)
    positions = piece.offset + np.add.outer(ys * stride_y, xs * stride_x)
    return np.add.outer(positions, first).ravel(), np.add.outer(positions, last).ravel()


def _within(own: range, wanted: range) -> range:
    """Intersects two ranges, counting from the start of `own`."""
    return range(max(wanted.start - own.start, 0), min(wanted.stop, own.stop) - own.start)
