import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import ConvolutionLowering, lacks
from qpipe.worker.passes.lowerings import _axes


class VolumeLayer(ConvolutionLowering):
    """Rewrites Conv3d, and pooling and padding in three dimensions, for tensors of four axes.

    For a convolution, the frames that a kernel sees at once become channels, and the output's frames a batch. That
    takes the same multiplications, and a copy of the input for each tap in depth. A pool goes over each frame, and then
    over depth.
    """

    name = "volume-layer"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if graphs.is_call(node, "pad") and len(graphs.shape(node)) > 4:
            given = graphs.arguments(node)
            return _padded if given["mode"] == "constant" and len(given["pad"]) <= 6 else None
        return _BY_NAME.get(op_name(node)) if lacks(node, context) else None


def _padded(x: Tensor, pad: list[int], value: float | None) -> Tensor:
    frames = functional.pad(x.reshape(-1, *x.shape[-3:]), pad, value=value)
    return frames.reshape(*x.shape[:-3], *frames.shape[1:])


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    (depth_stride, *strides), (margin, *margins), (spacing, *spacings) = (
        graphs.per_axis(y, 3) for y in (stride, padding, dilation)
    )
    *leading, channels, depth, height, width = x.shape
    batch, taps = math.prod(leading), weight.shape[2]
    frames = x.reshape(batch, channels, depth, height * width)
    if margin:
        frames = functional.pad(frames, (0, 0, margin, margin))
    count = (depth + 2 * margin - spacing * (taps - 1) - 1) // depth_stride + 1
    if taps > 1 or depth_stride > 1:
        starts = range(0, taps * spacing, spacing)
        seen = [frames[:, :, start : start + (count - 1) * depth_stride + 1 : depth_stride] for start in starts]
        frames = torch.cat(seen, 2).reshape(batch, channels * taps, count, -1)
    images = _axes.permuted(frames, [0, 2, 1, 3]).reshape(batch * count, -1, height, width)
    result = functional.conv2d(images, weight.flatten(1, 2), bias, strides, margins, spacings, groups)
    by_channel = _axes.permuted(result.reshape(batch, count, len(weight), -1), [0, 2, 1, 3])
    return by_channel.reshape(*leading, len(weight), count, *result.shape[2:])


def _pool(
    x: Tensor,
    pool: Callable[..., Tensor],
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    **options: Any,
) -> Tensor:
    if options.pop("divisor_override", None):
        raise Refused("it has a divisor of its own")
    geometry = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    if "dilation" in options:
        geometry["dilation"] = options.pop("dilation")
    by_axis = {key: graphs.per_axis(value, 3) for key, value in geometry.items()}
    *leading, depth, height, width = x.shape
    frames = x.reshape(1, -1, height, width)
    if (by_axis["kernel_size"][1:], by_axis["stride"][1:]) != ([1, 1], [1, 1]):
        frames = pool(frames, **{key: value[1:] for key, value in by_axis.items()}, **options)
    in_depth = {key: [value[0], 0 if key == "padding" else 1] for key, value in by_axis.items()}
    result = pool(frames.reshape(1, math.prod(leading), depth, -1), **in_depth, **options)
    return result.reshape(*leading, -1, *frames.shape[2:])


_BY_NAME: dict[str, Decomposition] = {
    "conv3d": _convolution,
    "avg_pool3d": functools.partial(_pool, pool=functional.avg_pool2d),
    "max_pool3d": functools.partial(_pool, pool=functional.max_pool2d),
}
