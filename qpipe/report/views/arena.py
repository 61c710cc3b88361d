"""Draws a method's arena over time, as text and as rectangles."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpipe.facts.numerics import Residence

WIDTH, HEIGHT = 900, 240
_COLUMNS, _MOST_ROWS = 64, 48


@dataclass(frozen=True)
class Rectangle:
    x: float
    y: float
    width: float
    height: float
    tensor: Residence


def extent(tensors: Sequence[Residence]) -> tuple[int, int]:
    """Gives the number of calls, and the bytes in use."""
    return max(x.last for x in tensors) + 1, max(x.offset + x.bytes for x in tensors)


def rectangles(tensors: Sequence[Residence]) -> list[Rectangle]:
    """Calls run from left to right, and addresses upwards."""
    calls, size = extent(tensors)
    across, up = WIDTH / calls, HEIGHT / size

    def rectangle(x: Residence) -> Rectangle:
        corner, sides = (
            (x.first * across, (size - x.offset - x.bytes) * up),
            ((x.last + 1 - x.first) * across, x.bytes * up),
        )
        left, top, width, height = (round(value, 2) for value in (*corner, *sides))
        return Rectangle(left, top, width, height, x)

    return list(map(rectangle, tensors))


def rows(tensors: Sequence[Residence]) -> list[tuple[str, str]]:
    """Gives a row for each call, or for a few in a long method: what is written, and a picture of the addresses."""
    calls, size = extent(tensors)
    stride, found = -(-calls // _MOST_ROWS), []
    for first in range(0, calls, stride):
        live = sorted((x for x in tensors if x.first < first + stride and x.last >= first), key=lambda x: x.first)
        cells = ["."] * _COLUMNS
        for x in live:
            start, end = x.offset * _COLUMNS // size, -(-(x.offset + x.bytes) * _COLUMNS // size)
            cells[start:end] = ("#" if x is live[-1] else "=") * (end - start)
        found.append((live[-1].layer if live else "", "".join(cells)))
    return found
