"""Lay out the graph of layers for the report's picture."""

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
    """As SVG paths."""
    width: int
    height: int


def draw(layers: list[Layer]) -> Drawing:
    """Depth runs left to right and turns round at each edge, so that a deep network fits on one screen."""
    depth: dict[str, int] = {}
    levels: dict[int, list[Layer]] = {}
    for layer in layers:
        depth[layer.id] = max((depth[name] + 1 for name in layer.inputs), default=0)
        levels.setdefault(depth[layer.id], []).append(layer)
    boxes, top = {}, _GAP
    for first in range(0, len(levels), _COLUMNS):
        row = [levels[level] for level in range(first, min(first + _COLUMNS, len(levels)))]
        for step, level in enumerate(row):
            column = _COLUMNS - 1 - step if first // _COLUMNS % 2 else step
            for lane, layer in enumerate(level):
                boxes[layer.id] = Box(layer, 2 + column * (BOX_WIDTH + _GAP), top + lane * _LANE)
        top += max(map(len, row)) * _LANE + _GAP
    edges = [_edge(boxes[name], box) for box in boxes.values() for name in box.layer.inputs]
    return Drawing(list(boxes.values()), edges, _COLUMNS * (BOX_WIDTH + _GAP) - _GAP + 4, top - _GAP)


def _edge(start: Box, end: Box) -> str:
    middle, centre = BOX_HEIGHT // 2, BOX_WIDTH // 2
    if abs(start.x - end.x) == BOX_WIDTH + _GAP and abs(start.y - end.y) % _LANE == 0:
        leaves, arrives = (start.x + BOX_WIDTH, end.x) if start.x < end.x else (start.x, end.x + BOX_WIDTH)
        return f"M{leaves} {start.y + middle}L{arrives} {end.y + middle}"
    first, last = start.x + centre, end.x + centre
    if start.y == end.y:  # a skip connection arcs over the layers between
        return f"M{first} {start.y}C{first} {start.y - _GAP} {last} {end.y - _GAP} {last} {end.y}"
    bottom = start.y + BOX_HEIGHT
    return f"M{first} {bottom}C{first} {bottom + _GAP} {last} {end.y - _GAP} {last} {end.y}"
