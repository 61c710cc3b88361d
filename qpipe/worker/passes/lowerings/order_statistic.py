"""Lowers medians and their kin to operators that only compare, and so are exact on codes."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

_LONGEST_NETWORK = 9
"""That is a median filter of 3 by 3, in 40 operators."""


class OrderStatistic(Lowering):
    """Rewrites `median`, `kthvalue`, `quantile` and `sort`, which ExecuTorch has no kernels for.

    Up to nine values go through a sorting network of `minimum` and `maximum`, which an NPU runs. A longer axis, or one
    whose indices are used, is left to `topk`, which runs on the quantized integers on the CPU.
    """

    name = "order-statistic"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        name, has_indices = op_name(node), patterns.gives_indices(node)
        if name in ("median", "nanmedian", "kthvalue"):
            return functools.partial(_kth, has_indices=has_indices) if "dim" in graphs.arguments(node) else _median
        if name in ("sort", "msort"):
            return functools.partial(_sort, has_indices=has_indices) if name == "sort" else lambda x: _sort(x)[0]
        return _quantile if name == "quantile" else None


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of Batcher's odd-even merge sort."""
    for run in (1 << level for level in range((count - 1).bit_length())):
        for gap in (run >> level for level in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                lows = range(start, min(start + gap, count - gap))
                yield from ((low, low + gap) for low in lows if low // (2 * run) == (low + gap) // (2 * run))


def _ranked(x: Tensor, axis: int, ranks: range) -> list[Tensor]:
    """Gives the values of these ranks, counted from the least, each with the axis kept."""
    if x.shape[axis] > _LONGEST_NETWORK:
        least = x.topk(ranks[-1] + 1, axis, largest=False)[0]
        return [_axes.sliced(least, axis, rank, rank + 1) for rank in ranks]
    lanes = [_axes.sliced(x, axis, at, at + 1) for at in range(x.shape[axis])] if x.shape[axis] > 1 else [x]
    for low, high in _comparators(len(lanes)):  # tracing drops those that no wanted rank depends on
        lanes[low], lanes[high] = torch.minimum(lanes[low], lanes[high]), torch.maximum(lanes[low], lanes[high])
    return [lanes[rank] for rank in ranks]


def _kth(x: Tensor, dim: int, keepdim: bool, has_indices: bool, k: int | None = None) -> list[Tensor]:
    shape, lines = _axes.reduced_shape(x, dim, keepdim), x if x.dim() else x.reshape(1)
    k = k or (lines.shape[dim] + 1) // 2
    if has_indices:
        return [_axes.reshaped(_axes.sliced(y, dim, k - 1, k), shape) for y in lines.topk(k, dim, largest=False)]
    return [_axes.reshaped(_ranked(*_axes.around(lines, dim), range(k - 1, k))[0], shape)]


def _median(x: Tensor) -> Tensor:
    return _kth(_axes.reshaped(x, [x.numel()]), 0, keepdim=False, has_indices=False)[0]


def _sort(
    x: Tensor, dim: int = 0, descending: bool = False, stable: bool | None = False, has_indices: bool = False
) -> list[Tensor]:
    if not x.dim() or (stable and has_indices):
        raise Refused("`topk` does not keep equal values in order" if x.dim() else "it has no axis")
    if has_indices or x.shape[dim] > _LONGEST_NETWORK:
        return list(x.topk(x.shape[dim], dim, largest=descending))
    lines, axis = _axes.around(x, dim)
    ranked = _ranked(lines, axis, range(x.shape[dim]))
    return [_axes.reshaped(torch.cat(ranked[::-1] if descending else ranked, axis), x.shape)]


def _quantile(x: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    if isinstance(q, Tensor):
        raise Refused("its quantile is a tensor")
    lines, axis = (_axes.reshaped(x, [x.numel()]), 0) if dim is None else _axes.around(x, dim)
    # PyTorch's own rounding decides which neighbour a rank is nearest to.
    rank = float(torch.arange(float(lines.shape[axis])).quantile(q, interpolation=interpolation))
    lower, *upper = _ranked(lines, axis, range(math.floor(rank), math.ceil(rank) + 1))
    result = lower * (1 - rank % 1) + upper[0] * (rank % 1) if upper else lower
    return _axes.reshaped(result, _axes.reduced_shape(x, dim, keepdim))
