"""Finds the operators within some layers of a TOSA operator."""

import re
from collections.abc import Callable, Iterable, Mapping

from qpipe.facts import Origin
from qpipe.worker.backends.tosa.graph import Block, Operator


def upstream(block: Block, start: list[Operator], layers: int) -> list[Operator]:
    """Lists the nearest first."""

    def edges(operator: Operator) -> Iterable[tuple[str, Operator]]:
        return ((x, block.producers[x]) for x in operator.inputs if x in block.producers and not block.is_constant(x))

    return _within(block, start, layers, edges)


def downstream(block: Block, start: list[Operator], layers: int) -> list[Operator]:
    return _within(block, start, layers, lambda x: ((name, y) for name in x.outputs for y in block.readers(name)))


def _within(
    block: Block, start: list[Operator], layers: int, edges: Callable[[Operator], Iterable[tuple[str, Operator]]]
) -> list[Operator]:
    """An edge counts if it carries codes, unless a reshape has made them, which Vela does not see."""
    found: dict[str, Operator] = {}
    level = list(start)
    for _ in range(layers):
        beyond: list[Operator] = []
        for operator in level:  # it grows with the operators of the same layer
            if operator.output not in found:
                found[operator.output] = operator
                for name, neighbour in edges(operator):
                    counts = block.holds_codes(name) and block.producers[name].op != "RESHAPE"
                    (beyond if counts else level).append(neighbour)
        level = beyond
    return list(found.values())


def origin_of(block: Block, operator: Operator, origins: Mapping[str, Origin]) -> Origin | None:
    nearest_first = upstream(block, [operator], len(block.operators))
    names = (re.sub(r"(_n\d+)+$", "", x.output) for x in nearest_first)  # what a rewrite made is named after the old
    return next((origins[name] for name in names if name in origins), None)
