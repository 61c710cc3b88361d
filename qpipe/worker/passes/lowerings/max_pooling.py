"""Lowers the max pools that no integer kernel has: those with a dilation, and those whose indices are used."""

import functools
import math
import operator
import re
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import decompositions, graphs, moves, patterns, qdq
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

aten = torch.ops.aten
_MAX_POOL = re.compile(r"(adaptive_)?max_pool(\d)d(_with_indices)?")
Windows = list[list[int]]
"""These are the positions along one axis that each result looks at."""


class DilatedPooling(Lowering):
    """Rewrites a max pool with a dilation as the maximum of strided slices, an axis at a time."""

    name = "dilated-pooling"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not graphs.is_call(node, "max_pool1d", "max_pool2d", "max_pool3d"):
            return None
        is_dilated = max(graphs.per_axis(graphs.arguments(node)["dilation"], 1)) > 1
        return (lambda x: _maxima(x, _windows(node))) if is_dilated else None


class PoolValues(Fix):
    """Pools a second time, for the values alone, where a max pool's indices are used.

    Only a pool without indices has integer kernels.
    """

    name = "pool-values"
    kind = "lowering"
    requires = ("microcontroller",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in _with_indices(module):
            values = [item for item in node.users if item.args[1] == 0 and item.users]
            if not values or context.stays_float(node):
                continue
            yield node
            build, name = Builder(node), op_name(node).removesuffix("_with_indices")
            pooled = build(getattr(aten, name).default, *node.args, **node.kwargs)
            pooled = build(operator.getitem, pooled, 0) if name.startswith("adaptive") else pooled
            for item in values:
                Builder(item).replace(pooled)


class PoolIndices(Fix):
    """Finds a max pool's indices with `argmax` and a table of its windows, where the runtime has no kernel for them.

    ExecuTorch has none for an adaptive pool or for three dimensions, and the standalone runtime has none at all.
    """

    name = "pool-indices"
    kind = "lowering"
    point = "coded"  # until the graph has been measured, an index is judged by the pool's own input
    requires = ("microcontroller",)
    satisfies = "missing-kernels"
    float_builds = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        for node in _with_indices(module):
            has_kernel = graphs.is_call(node, "max_pool1d_with_indices", "max_pool2d_with_indices")
            if has_kernel and not context.target.decomposes_floats:
                continue
            try:
                pool = functools.partial(_values_and_indices, windows=_windows(node))
            except Refused as refusal:
                yield Declined(node, str(refusal))
                continue
            yield node
            source, build = graphs.source(node), Builder(node)
            has_values = any(item.args[1] == 0 and item.users for item in node.users)
            if qdq.is_dequantize(source) and qdq.has_encoding(source) and not has_values:
                node.update_arg(0, graphs.source(source))
            build.replace(build.inline(*decompositions.trace(pool, node, Constants(module))))


def _with_indices(module: GraphModule) -> list[Node]:
    pools = (node for node in graphs.calls(module) if _MAX_POOL.fullmatch(op_name(node)))
    return [node for node in pools if patterns.gives_indices(node) and graphs.is_float(node)]


def _windows(pool: Node) -> list[Windows]:
    """Gives the windows along each pooled axis, filled up to one size by repeating an end."""
    given, result, axes = graphs.arguments(pool), graphs.value(pool), int(re.sub(r"\D", "", op_name(pool)))
    sizes = graphs.shape(graphs.source(pool))[-axes:]
    counts = (result if isinstance(result, Tensor) else result[0]).shape[-axes:]
    if "output_size" in given:
        return list(map(_adaptive_windows, sizes, counts))
    geometry = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["dilation"]
    return list(map(_sliding_windows, sizes, counts, *(graphs.per_axis(x, axes) for x in geometry)))


def _adaptive_windows(size: int, count: int) -> Windows:
    spans = [range(at * size // count, math.ceil((at + 1) * size / count)) for at in range(count)]
    width = max(map(len, spans))
    return [[min(span.start + tap, span[-1]) for tap in range(width)] for span in spans]


def _sliding_windows(size: int, count: int, kernel: int, stride: int, padding: int, dilation: int) -> Windows:
    windows = []
    for start in range(-padding, count * stride - padding, stride):
        taps = range(start, start + kernel * dilation, dilation)
        if not (inside := [at for at in taps if 0 <= at < size]):
            raise Refused("one of its windows has nothing but padding")
        windows.append([min(max(at, inside[0]), inside[-1]) for at in taps])
    return windows


def _maxima(x: Tensor, windows: list[Windows]) -> Tensor:
    for axis, along in enumerate(windows, -len(windows)):
        lines, at = _axes.around(x, axis)
        taps = (_picked(lines, at, list(positions)) for positions in zip(*along, strict=True))
        shape = [len(along) if index == axis else size for index, size in enumerate(x.shape, -x.dim())]
        x = _axes.reshaped(functools.reduce(torch.maximum, taps), shape)
    return x


def _picked(x: Tensor, axis: int, positions: list[int]) -> Tensor:
    if positions == list(range(x.shape[axis])):
        return x
    pieces = []
    for start, count, stride in moves.runs(positions):
        piece = aten.slice(x, axis, start, start + (count - 1) * stride + 1, stride or 1)
        pieces += [piece] * (1 if stride else count)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def _values_and_indices(x: Tensor, windows: list[Windows]) -> tuple[Tensor, Tensor]:
    leading, sizes = x.shape[: -len(windows)], x.shape[-len(windows) :]
    table = torch.zeros(1, 1, dtype=torch.long)
    for size, along in zip(sizes, map(torch.tensor, windows), strict=True):
        table = (table[:, None, :, None] * size + along[None, :, None, :]).flatten(2).flatten(0, 1)
    (count, width), positions = table.shape, table.flatten()
    seen = x.reshape(math.prod(leading), -1).index_select(1, positions).reshape(-1, count, width)
    places = seen.argmax(2) + torch.arange(count).view(1, -1) * width
    shape = [*leading, *map(len, windows)]
    return seen.amax([2]).reshape(shape), positions.int().index_select(0, places.flatten()).reshape(shape).long()
