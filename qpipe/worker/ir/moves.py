"""Expresses any data movement with `slice`, `reshape`, `permute`, `expand` and `cat`, which every target has.

The operator is run on element numbers instead of values, which gives the source of each element of its result. That map
is then matched against patterns of rising cost.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, sizes
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten
_MOST_PIECES = 32
Run = tuple[int, int, int]
"""A run has a start, a count, and a stride of zero or more."""


def keeps_order(node: Node) -> bool:
    """Tells whether a movement of one tensor only gives it another shape."""
    source, result = graphs.value(graphs.source(node)), graphs.value(node)
    is_fixed = isinstance(result, Tensor) and sizes.is_fixed(source) and sizes.is_fixed(result)
    if not is_fixed or source.numel() != result.numel() or graphs.mutates(node):
        return False
    numbers = torch.arange(source.numel()).double()
    return torch.equal(graphs.evaluate(node, lambda _: numbers.view(source.shape)).flatten(), numbers)


def places_values(node: Node) -> bool:
    """Tells whether a call puts a tensor's values at some indices, in the place of those that were there."""
    if not graphs.is_call(node, "index_put", "index_copy", "scatter"):
        return False
    given = graphs.arguments(node)
    return not (given.get("accumulate") or "reduce" in given or "value" in given)


def forward_slices(module: GraphModule, assembled: Iterable[Node]) -> None:
    """Takes each slice of an assembled tensor from its parts, so that a run of writes ends as one `cat` of them all."""
    joins, written = {node for node in assembled if graphs.is_call(node, "cat")}, graphs.written_buffers(module)
    parts = {x for join in joins for part in join.all_input_nodes for x in graphs.reachable(part, _sliced_from)}

    def cut(build: Builder, source: Node, axis: int, span: range) -> Node:
        if len(span) == graphs.shape(source)[axis]:
            return source
        if source.op == "get_attr" and source.target not in written:
            return build.constant(graphs.attribute(module, source).narrow(axis, span.start, len(span)))
        if source not in joins or graphs.arguments(source)["dim"] != axis:
            return build(aten.slice.Tensor, source, axis, span.start, span.stop)
        pieces, start = [], 0
        for part in graphs.arguments(source)["tensors"]:
            size = graphs.shape(part)[axis]
            if overlap := range(max(span.start - start, 0), min(span.stop - start, size)):
                pieces.append(cut(build, part, axis, overlap))
            start += size
        if len(pieces) > 1:
            joins.add(joined := build(aten.cat.default, pieces, axis))
        return joined if len(pieces) > 1 else pieces[0]

    for node in graphs.calls(module, "slice"):
        source, given = graphs.source(node), graphs.arguments(node)
        if given["step"] == 1 and (source in joins or (source.op == "get_attr" and node in parts)):
            axis, build = given["dim"] % len(graphs.shape(node)), Builder(node)
            if span := range(graphs.shape(source)[axis])[given["start"] : given["end"]]:
                build.replace(cut(build, source, axis, span))


def _sliced_from(node: Node) -> list[Node]:
    return [graphs.source(node)] if graphs.is_call(node, "slice") else []


def spell_out(node: Node, build: Builder) -> Any:
    """Builds the nodes that replace one, or gives None if it would take too many."""
    sources = [x for x in node.all_input_nodes if graphs.is_float(x)]
    constants = Constants(build.module) if len(sources) < len(node.all_input_nodes) else None
    if not all(x in sources or (constants and x in constants) for x in node.all_input_nodes):
        return None  # indices that are only known at run time
    ends = list(itertools.accumulate((math.prod(graphs.shape(x)) for x in sources), initial=1))
    numbers = {
        x: torch.arange(ends[at], ends[at + 1]).double().reshape(graphs.shape(x)) for at, x in enumerate(sources)
    }
    maps = graphs.evaluate(node, lambda x: numbers[x] if x in numbers or not constants else constants[x])
    results = [_gather(build, sources, numbers, x) for x in (maps if isinstance(maps, list | tuple) else [maps])]
    if None in results:
        return None
    return results if isinstance(maps, list | tuple) else results[0]


def _gather(build: Builder, sources: list[Node], numbers: dict[Node, Tensor], wanted: Tensor) -> Node | None:
    if not wanted.numel():
        return None
    used = [
        x for x in sources if numbers[x].numel() and ((wanted >= numbers[x].min()) & (wanted <= numbers[x].max())).any()
    ]
    if wanted.min() < 1:  # zeros that the operator adds, as `diag` does
        zero = build.constant(torch.zeros([1] * max(1, wanted.dim())))
        used, numbers = [zero, *used], numbers | {zero: torch.zeros(graphs.shape(zero), dtype=torch.float64)}
    # Side by side along some axis, the sources may form one tensor of which the result picks whole rows and columns.
    for axis in range(numbers[used[0]].dim()):
        if len({numbers[x].movedim(axis, 0).shape[1:] if axis < numbers[x].dim() else None for x in used}) == 1:
            joined = torch.cat([numbers[x] for x in used], axis)
            if plan := _by_axis(joined, wanted):
                return build.reshape(_pick_by_axis(build, used, axis, plan), wanted.shape)
    flat = torch.cat([numbers[x].flatten() for x in used])
    if not (plan := _by_axis(flat, wanted.flatten())):
        return None
    flattened = [build(aten.reshape.default, x, [-1]) for x in used]
    return build.reshape(_pick_by_axis(build, flattened, 0, plan), wanted.shape)


def _by_axis(source: Tensor, wanted: Tensor) -> tuple[list[list[int]], list[int]] | None:
    """Finds the indices along each of the source's axes, and an order of those axes, that give the wanted elements."""
    place = torch.full((int(source.max()) + 1,), -1).index_put((source.flatten().long(),), torch.arange(source.numel()))
    coordinates = [x.flatten() for x in torch.unravel_index(place[wanted.long()], source.shape)]
    for order in itertools.permutations(range(source.dim())) if source.dim() <= 4 else [tuple(range(source.dim()))]:
        for shape in _shapes(source, wanted, coordinates, order):
            grids = [
                coordinates[axis].reshape(shape).movedim(at, 0).reshape(shape[at], -1) for at, axis in enumerate(order)
            ]
            if all((grid == grid[:, :1]).all() for grid in grids):
                indices = [grids[order.index(axis)][:, 0].tolist() for axis in range(source.dim())]
                if all(_repeats(picks) or len(runs(picks)) <= _MOST_PIECES for picks in indices):
                    return indices, list(order)
    return None


def _shapes(source: Tensor, wanted: Tensor, coordinates: list[Tensor], order: tuple[int, ...]) -> list[list[int]]:
    """Lists shapes of the source's rank for the result: its own, and those in which one axis takes all repetition."""
    distinct = [len(coordinates[axis].unique()) for axis in order]
    shapes = [list(wanted.shape)] if wanted.dim() == source.dim() else []
    for at in range(len(order)):
        others = math.prod(distinct) // distinct[at]
        if wanted.numel() % others == 0:
            shapes.append([*distinct[:at], wanted.numel() // others, *distinct[at + 1 :]])
    return shapes


def runs(indices: list[int]) -> list[Run]:
    found: list[Run] = []
    for index in indices:
        start, count, stride = found[-1] if found else (index + 1, 0, 0)
        if count == 1 and index >= start:
            found[-1] = start, 2, index - start
        elif count > 1 and index == start + count * stride:
            found[-1] = start, count + 1, stride
        else:
            found.append((index, 1, 1))
    return found


def _repeats(indices: list[int]) -> int:
    """Tells how often each index repeats, if they are 0, 0, 1, 1 and so on."""
    times = indices.count(0)
    is_regular = times > 1 and indices == [at // times for at in range(len(indices))] and not len(indices) % times
    return times if is_regular else 0


def _pick_by_axis(build: Builder, sources: list[Node], joined_on: int, plan: tuple[list[list[int]], list[int]]) -> Node:
    indices, order = plan
    result = _pick(build, sources, joined_on, indices[joined_on])
    for axis in range(len(indices)):
        result = result if axis == joined_on else _pick(build, [result], axis, indices[axis])
    return result if order == sorted(order) else build(aten.permute.default, result, order)


def _pick(build: Builder, sources: list[Node], axis: int, indices: list[int]) -> Node:
    shape = graphs.shape(sources[0])
    if len(sources) == 1 and (times := _repeats(indices)) and len(indices) == times * shape[axis] and shape[axis] > 1:
        grouped = [math.prod(shape[: axis + 1]), 1, math.prod(shape[axis + 1 :])]
        repeated = build(aten.expand.default, build(aten.reshape.default, sources[0], grouped), [-1, times, -1])
        return build(aten.reshape.default, repeated, [*shape[:axis], len(indices), *shape[axis + 1 :]])
    starts = list(itertools.accumulate((graphs.shape(x)[axis] for x in sources), initial=0))
    pieces = []
    for at, group in itertools.groupby(indices, lambda index: sum(index >= start for start in starts) - 1):
        for start, count, stride in runs([index - starts[at] for index in group]):
            piece = sources[at]
            if (start, count if stride else 1) != (0, graphs.shape(piece)[axis]):
                piece = build(aten.slice.Tensor, piece, axis, start, start + (count - 1) * stride + 1, stride or 1)
            pieces += [piece] * (1 if stride else count)
    return pieces[0] if len(pieces) == 1 else build(aten.cat.default, pieces, axis)
