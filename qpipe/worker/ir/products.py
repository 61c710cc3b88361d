"""Treats any convolution or linear layer as one matrix product for each of its groups.

The weight is then `[groups, outputs, inputs]`, and what it is applied to is `[groups, inputs, positions]`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.worker.ir import graphs

_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
NAMES = ("linear", "convolution", "conv1d", "conv2d", "conv3d", *_TRANSPOSED)


def groups(call: Node) -> int:
    return int(graphs.arguments(call).get("groups", 1))


def output_axis(call: Node) -> int:
    """Gives the axis of the weight that has the output channels."""
    return 1 if graphs.is_call(call, *_TRANSPOSED) or graphs.arguments(call).get("transposed") else 0


def as_matrices(call: Node, weight: Tensor) -> Tensor:
    grouped: Tensor = weight.unflatten(0, (groups(call), -1))
    return (grouped.transpose(1, 2) if output_axis(call) else grouped).flatten(2)


def as_weight(call: Node, matrices: Tensor, like: Tensor) -> Tensor:
    if output_axis(call):
        matrices = matrices.unflatten(2, (len(like) // groups(call), -1)).transpose(1, 2)
    return matrices.reshape(like.shape)


def patches(call: Node, weight: Tensor, x: Tensor) -> Tensor:
    """Gathers the inputs of each position of the result, by running the layer with an identity for weights."""
    if graphs.is_call(call, "linear"):
        return x.reshape(1, -1, x.shape[-1]).mT
    kernel, x, given = weight.shape[2:], _batched(x, weight), graphs.arguments(call)
    if graphs.is_call(call, "conv2d") and not isinstance(given["padding"], str):  # the same, several times faster
        geometry = (graphs.per_axis(given[name], 2) for name in ("dilation", "padding", "stride"))
        return _by_group(call, _windows(x, kernel, *geometry))
    identity = torch.eye(math.prod(kernel)).reshape(-1, *kernel).unsqueeze(1 - output_axis(call))
    taps = _applied(call, x.flatten(0, 1).unsqueeze(1), identity, groups=1)
    return _by_group(call, taps.reshape(len(x), -1, math.prod(taps.shape[2:])))


def _windows(x: Tensor, kernel: Sequence[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    """Gathers windows as `im2col` does, with one copy at most."""
    if any(padding):
        x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        x = x.unfold(2 + axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])[..., :: dilation[axis]]
    return x.permute(0, 1, 4, 5, 2, 3).flatten(1, 3).flatten(2)


def results(call: Node, weight: Tensor, x: Tensor) -> Tensor:
    """Computes the result without its bias, as `[groups, outputs, positions]`."""
    if graphs.is_call(call, "linear"):
        return weight @ patches(call, weight, x)
    return _by_group(call, _applied(call, _batched(x, weight), weight).flatten(2))


def _batched(x: Tensor, weight: Tensor) -> Tensor:
    return x if x.dim() == weight.dim() else x[None]


def _applied(call: Node, x: Tensor, weight: Tensor, **changes: int) -> Tensor:
    target: Any = call.target
    result: Tensor = target(*(graphs.arguments(call) | {"input": x, "weight": weight, "bias": None} | changes).values())
    return result


def _by_group(call: Node, images: Tensor) -> Tensor:
    count = groups(call)
    return images.transpose(0, 1).reshape(count, images.shape[1] // count, -1)
