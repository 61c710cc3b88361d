"""Lowers the writes at indices that are more than data movement."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions, graphs
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes


class IndexedWrite(Lowering):
    """Rewrites `index_add`, `scatter_add` and `index_put` with `accumulate` as a matrix product and a sum.

    The quantizers take `index_put` for data movement, so its kernel would add raw integers. The matrix has a one where
    a value goes, and is computed on the CPU if the indices are not constants. Writing one number under a mask, as in
    `x[x < 0] = 0`, or at constant indices, becomes a `where`.
    """

    name = "indexed-write"
    satisfies = "lowering-mismatch"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        name, given = op_name(node), graphs.arguments(node)
        if name == "index_put":
            *skipped, last = given["indices"]
            is_masked = not any(skipped) and last and graphs.value(last).dtype == torch.bool
            if is_masked and math.prod(graphs.shape(given["values"])) == 1 and not given["accumulate"]:
                return _put_under_mask
            return _put_adding if given["accumulate"] else None
        if name == "scatter_reduce" and given["reduce"] == "sum" and given["include_self"]:
            return _scatter_add
        if name == "scatter" and "reduce" not in given and "value" in given:
            return functools.partial(_fill, mark=torch.scatter)
        if name == "index_fill":
            return functools.partial(_fill, mark=torch.index_fill)
        return _index_add if name == "index_add" else _scatter_add if name == "scatter_add" else None


def _filled(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor) and not decompositions.is_constant(value):
        return torch.where(mask, value.reshape([1] * x.dim()), x)
    return x.masked_fill(mask, float(value))


def _put_under_mask(x: Tensor, indices: list[Tensor], values: Tensor) -> Tensor:
    mask, later = indices[-1], x.dim() - indices[-1].dim() - len(indices) + 1
    return _filled(x, _axes.reshaped(mask, [*mask.shape, *[1] * later]), values)


def _fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float, mark: Decomposition) -> Tensor:
    if not decompositions.is_constant(index):
        raise Refused("its indices are not constants")
    return _filled(x, mark(torch.zeros(x.shape), dim, index, 1.0) > 0, value)


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    return _put_adding(x, [*[None] * (dim % x.dim()), index], source if alpha == 1 else source * alpha)


def _put_adding(x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, end = min(given), max(given) + 1
    if len(given) < end - first or any(index.dtype == torch.bool for index in given.values()):
        raise Refused("its indices are masks, or are not for adjacent axes")
    places = torch.broadcast_shapes(*(index.shape for index in given.values()))
    wanted = [*x.shape[:first], *places, *x.shape[end:]]
    values = values if list(values.shape) == wanted else values.expand(wanted)
    rows = _axes.reshaped(values, [math.prod(x.shape[:first]), math.prod(places), math.prod(x.shape[end:])])
    _axes.require_small(math.prod(x.shape[first:end]), math.prod(places))
    hits = _hits(x.shape[first:end], list(given.values()), places)
    if all(map(decompositions.is_constant, given.values())):
        return _added(x, _axes.multiplied(rows, 1, hits.float()))
    columns = _axes.reshaped(_axes.moved(rows, 1, 0), [1, rows.shape[1], -1])
    sums = torch.bmm(_axes.as_numbers(hits.reshape(1, *hits.shape)), columns)
    return _added(x, _axes.moved(sums.reshape(len(hits), len(rows), -1), 0, 1))


def _hits(sizes: Sequence[int], indices: list[Tensor], places: Sequence[int]) -> Tensor:
    """Tells for each position along some axes, and for each place in their indices, whether the one names the other."""
    matches = []
    for size, index, grid in zip(sizes, indices, torch.meshgrid(*map(torch.arange, sizes), indexing="ij"), strict=True):
        positions = grid.reshape(-1, *[1] * len(places))
        matches.append((index == positions) | (index == positions - size))
    return _axes.reshaped(functools.reduce(torch.logical_and, matches), [math.prod(sizes), math.prod(places)])


def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    if not decompositions.is_constant(index):
        raise Refused("its indices are not constants")
    for axis, size in enumerate(index.shape):
        src = src if src.shape[axis] == size else _axes.sliced(src, axis, 0, size)
    lines = index.movedim(dim, -1).reshape(-1, index.shape[dim])
    covers_the_others = len(lines) == x.numel() // x.shape[dim]
    if covers_the_others and torch.equal(lines, lines[:1].expand_as(lines)):
        return _index_add(x, dim, torch.nn.Parameter(lines[0], False), src, 1)
    targets = torch.arange(x.numel()).view(x.shape).gather(dim, index).flatten()
    return _index_add(x.reshape(-1), 0, torch.nn.Parameter(targets, False), src.reshape(-1), 1).reshape(x.shape)


def _added(x: Tensor, sums: Tensor) -> Tensor:
    sums = _axes.reshaped(sums, x.shape)
    return sums if decompositions.is_constant(x) and not x.any() else x + sums
