import functools
import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

_ADAPTIVE = {f"adaptive_{kind}_pool{axes}d": axes for kind in ("avg", "max") for axes in (1, 2, 3)}
_AVERAGES = {"avg_pool1d": 1, "avg_pool2d": 2}
_LARGEST_PADDED_WINDOW = 8
"""No Ethos-U takes a larger window in an average that leaves its padding out of the count."""


class UnevenPooling(Lowering):
    """Rewrites a pool whose windows differ in size, or in their divisor, an axis at a time.

    That is an adaptive pool whose output does not divide its input, or an average with `divisor_override`, with
    `ceil_mode`, or with a large padded window. An average multiplies by a matrix of weights. A maximum repeats elements
    until its windows are of one size.
    """

    name = "uneven-pooling"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        name, given = op_name(node), graphs.arguments(node)
        if axes := _ADAPTIVE.get(name):
            sizes = graphs.shape(graphs.source(node))[-axes:]
            counts = graphs.per_axis(given["output_size"], axes)
            if (axes < 3 and not any(map(int.__mod__, sizes, counts))) or patterns.gives_indices(node):
                return None  # `pooling` has these
            return functools.partial(_adaptive_average if "avg" in name else _adaptive_maximum, counts=counts)
        if (axes := _AVERAGES.get(name)) and _is_uneven(node, axes):
            return functools.partial(_average, axes=axes)
        return None


def _is_uneven(node: Node, axes: int) -> bool:
    given = graphs.arguments(node)
    kernel, padding = graphs.per_axis(given["kernel_size"], axes), graphs.per_axis(given["padding"], axes)
    strides, sizes = graphs.per_axis(given["stride"] or kernel, axes), graphs.shape(graphs.source(node))[-axes:]
    overhangs = any(
        (count - 1) * stride + window > size + 2 * margin
        for count, stride, window, size, margin in zip(
            graphs.shape(node)[-axes:], strides, kernel, sizes, padding, strict=True
        )
    )
    counts_padding = given["count_include_pad"] and any(padding)
    counts_each_window = (any(padding) or overhangs) and not counts_padding
    return bool(
        given.get("divisor_override")
        or (overhangs and counts_padding)
        or (counts_each_window and max(kernel) > _LARGEST_PADDED_WINDOW)
    )


def _adaptive_average(x: Tensor, counts: list[int]) -> Tensor:
    for axis, count in enumerate(counts, -len(counts)):
        x = _axes.multiplied(x, axis, functional.adaptive_avg_pool1d(_axes.identity(x.shape[axis], count), count).T)
    return x


def _adaptive_maximum(x: Tensor, counts: list[int]) -> list[Tensor]:
    for axis, count in enumerate(counts, x.dim() - len(counts)):
        if (size := x.shape[axis]) == count:
            continue
        windows = [range(at * size // count, math.ceil((at + 1) * size / count)) for at in range(count)]
        width = max(map(len, windows))
        lines = x.reshape(1, math.prod(x.shape[:axis]), size, -1)
        if size != count * width:
            lines = lines.index_select(
                2, torch.tensor([at for span in windows for at in [*span, *[span[-1]] * width][:width]])
            )
        x = functional.max_pool2d(lines, (width, 1)).reshape(*x.shape[:axis], count, *x.shape[axis + 1 :])
    return [x]


def _average(
    x: Tensor,
    axes: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Tensor:
    geometry = zip(
        *(graphs.per_axis(given, axes) for given in (kernel_size, stride or kernel_size, padding)), strict=True
    )
    for axis, (window, hop, margin) in enumerate(geometry, -axes):
        units = _axes.identity(x.shape[axis], x.shape[axis])
        matrix = functional.avg_pool1d(units, window, hop, margin, ceil_mode, count_include_pad).T
        if divisor_override:
            matrix = (matrix > 0) / (divisor_override if axis == -1 else 1)
        x = _axes.multiplied(x, axis, matrix)
    return x
