"""Lays out the graph of layers for the report's picture."""

from collections.abc import Iterable
from dataclasses import dataclass

from qpipe.facts.numerics import Layer

BOX_WIDTH, BOX_HEIGHT, _GAP = 132, 38, 22
_COLUMNS = 7
_LANE = BOX_HEIGHT + 12


@dataclass(frozen=True)
class Box:
    layer: Layer
    x: int
    y: int


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]
    edges: list[str]
    """Each is an SVG path."""
    width: int
    height: int


def draw(layers: list[Layer]) -> Drawing:
    """Places layers left to right by depth, turning back at each margin, so that a deep network fits on one screen."""
    depth: dict[str, int] = {}
    levels: dict[int, list[Layer]] = {}
    for layer in layers:
        depth[layer.id] = max((depth[name] + 1 for name in layer.inputs), default=0)
        levels.setdefault(depth[layer.id], []).append(layer)
    boxes, top = {}, _GAP
    for first in range(0, len(levels), _COLUMNS):
        row = [levels[level] for level in range(first, min(first + _COLUMNS, len(levels)))]
        for place, level in enumerate(row):
            column = _COLUMNS - 1 - place if first // _COLUMNS % 2 else place
            for lane, layer in enumerate(level):
                boxes[layer.id] = Box(layer, 2 + column * (BOX_WIDTH + _GAP), top + lane * _LANE)
        top += max(map(len, row)) * _LANE + _GAP
    edges = [_edge(boxes[name], box, boxes.values()) for box in boxes.values() for name in box.layer.inputs]
    return Drawing(list(boxes.values()), edges, _COLUMNS * (BOX_WIDTH + _GAP) - _GAP + 4, top - _GAP)


def _edge(start: Box, end: Box, boxes: Iterable[Box]) -> str:
    """Routes an edge through the gaps between columns and between lanes, so that no box hides it."""
    middle, centre = start.y + BOX_HEIGHT // 2, end.x + BOX_WIDTH // 2
    if start.x == end.x and not any(box.x == start.x and start.y < box.y < end.y for box in boxes):
        return f"M{centre} {start.y + BOX_HEIGHT}L{centre} {end.y}"
    goes_right = start.x < end.x or start.x == end.x < BOX_WIDTH
    leaves, shift = (start.x + BOX_WIDTH, _GAP) if goes_right else (start.x, -_GAP)
    if abs(start.x - end.x) == BOX_WIDTH + _GAP and abs(start.y - end.y) <= _LANE:
        return f"M{leaves} {middle}L{leaves + shift} {end.y + BOX_HEIGHT // 2}"
    gap, above = leaves + shift // 2, end.y - (_LANE - BOX_HEIGHT) * 3 // 4
    return f"M{leaves} {middle}L{gap} {middle}L{gap} {above}L{centre} {above}L{centre} {end.y}"
