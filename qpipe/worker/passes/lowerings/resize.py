import functools
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes

aten = torch.ops.aten
_PLANAR = {
    "upsample_nearest": aten.upsample_nearest2d.default,
    "upsample_nearest_exact": aten._upsample_nearest_exact2d.default,
    "upsample_linear": aten.upsample_bilinear2d.default,
    "upsample_bilinear": aten.upsample_bilinear2d.default,
    "upsample_trilinear": aten.upsample_bilinear2d.default,
    "upsample_bilinear_aa": aten._upsample_bilinear2d_aa.default,
    "upsample_bicubic": aten.upsample_bicubic2d.default,
    "upsample_bicubic_aa": aten._upsample_bicubic2d_aa.default,
}
"""This maps an operator's name, without its number of dimensions, to one that does the same to a column."""
_MOST_TAPS = 25
_MOST_SLICES = 32


class ResizedAxis(NamedTuple):
    place: int
    size: int
    wanted: int
    scale: float | None

    @property
    def factor(self) -> int | None:
        """Gives the factor by which the axis grows, if that is a whole number."""
        factor, rest = divmod(self.wanted, self.size)
        return factor if not rest and self.scale in (None, factor) else None


class Resize(Lowering):
    """Rewrites upsampling and interpolation, by any factor, as copies, a depthwise convolution or linear layers.

    Nearest-neighbour resizing only copies. Bilinear upsampling by a small whole number is that, and then a filter. Any
    other, with `align_corners` or bicubic too, multiplies each axis by its matrix of weights; the summary says so if
    that is large.
    """

    name = "resize"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        kind = re.sub(r"\dd", "", op_name(node))
        if kind not in _PLANAR or "scale_factors" not in (given := graphs.arguments(node)):
            return None
        before, after = graphs.shape(given["input"]), graphs.shape(node)
        scales = given["scale_factors"] or [None] * (len(before) - 2)
        axes = [ResizedAxis(index, before[index], after[index], scale) for index, scale in enumerate(scales, 2)]
        if all(axis.factor == 1 for axis in axes):
            return lambda x: x
        if not lacks(node, context) and _is_taken(kind, axes, before[0], context):
            return None
        if "nearest" in kind:
            gathers = "index_select" not in context.target.lacks
            return functools.partial(_nearest, operator=_PLANAR[kind], axes=axes, gathers=gathers)
        return functools.partial(_interpolated, operator=_PLANAR[kind], axes=axes)


def _is_taken(kind: str, axes: list[ResizedAxis], batch: int, context: Context) -> bool:
    factors = {axis.factor for axis in axes}
    if (taken := context.target.resize_factors) is not None:
        return batch == 1 and any(factors == {factor} for factor in taken)
    return kind != "upsample_nearest" or None not in factors


def _nearest(x: Tensor, operator: Any, axes: list[ResizedAxis], gathers: bool) -> Tensor:
    x = _axes.moved(x, 1, -1)  # where the kernels have the channels, so that each copy is a whole pixel
    for axis in reversed(axes):
        at = axis.place - 1
        sources = operator(torch.arange(axis.size).double().view(1, 1, -1, 1), [axis.wanted, 1], axis.scale)
        sources = sources.flatten().long()
        if axis.factor:
            x = _repeated(x, at, axis.factor)
        elif gathers or axis.wanted <= _MOST_SLICES:
            x = x.index_select(at, sources)
        else:
            x = _axes.multiplied(x, at, _axes.identity(axis.size, axis.wanted)[sources])
    return _axes.moved(x, -1, 1)


def _repeated(x: Tensor, axis: int, times: int) -> Tensor:
    if times == 1:
        return x
    lines = x.reshape(math.prod(x.shape[: axis + 1]), -1)
    return torch.cat([lines] * times, 1).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def _interpolated(x: Tensor, align_corners: bool, operator: Any, axes: list[ResizedAxis]) -> Tensor:
    factors = [axis.factor for axis in axes if axis.factor]
    is_periodic = operator is aten.upsample_bilinear2d.default and not align_corners and len(axes) == len(factors) < 3
    if is_periodic and math.prod(len(_filter(factor)) for factor in factors) <= _MOST_TAPS:
        return _smoothed(x, factors)
    for axis in sorted(axes, key=lambda axis: axis.wanted / axis.size):
        columns = _axes.identity(axis.size, axis.wanted)[:, None, :, None].expand(-1, -1, -1, 2)
        matrix = operator(columns, [axis.wanted, 2], align_corners, axis.scale)[:, 0, :, 0].T
        x = _axes.multiplied(x, axis.place, matrix)
    return x


def _filter(factor: int) -> Tensor:
    """Gives the filter that turns nearest-neighbour upsampling by this factor into linear interpolation."""
    return torch.tensor([1.0] * factor if factor % 2 else [0.5, *[1.0] * (factor - 1), 0.5]) / factor


def _smoothed(x: Tensor, factors: list[int]) -> Tensor:
    copies = _axes.moved(x, 1, -1)
    for axis, factor in reversed(list(enumerate(factors, 1))):
        copies = _repeated(copies, axis, factor)
        if margin := factor // 2:
            first, last = (
                _axes.sliced(copies, axis, start, start + margin) for start in (0, copies.shape[axis] - margin)
            )
            copies = torch.cat([first, copies, last], axis)
    kernel = functools.reduce(torch.outer, map(_filter, factors))
    convolve = functional.conv1d if len(factors) == 1 else functional.conv2d
    return convolve(_axes.moved(copies, -1, 1), kernel.expand(x.shape[1], 1, *kernel.shape), groups=x.shape[1])
