"""Knows which padding CMSIS-NN's convolutions can do themselves. Images are NHWC here."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.backends.cortex_m.contract import UNEVEN_PADDING
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

CONVOLUTIONS = ("quantized_conv2d_nhwc", "quantized_depthwise_conv2d_nhwc")


def of(convolution: Node) -> list[int]:
    """Gives the padding at the top, left, bottom and right."""
    return (list(graphs.arguments(convolution)["padding"]) * 2)[:4]


def may_be_uneven(context: Context) -> bool:
    return context.target.has_release(UNEVEN_PADDING)


def argument(convolution: Node, sizes: Sequence[int], amounts: Sequence[int], uneven: bool) -> list[int] | None:
    """Gives the `padding` argument for some amounts. A kernel pads both ends alike, or if `uneven` as "same" does."""
    given: dict[str, Any] = graphs.arguments(convolution)
    window = graphs.shape(given["weight"])[1:3]
    if any(amount >= window[side % 2] for side, amount in enumerate(amounts)):
        return None
    if sizes[0] == window[0] == 1 and any(amounts):  # the kernel for one row has faults at its ends
        return None
    if amounts[:2] == amounts[2:]:
        return list(amounts[:2])
    if not uneven:
        return None
    geometry = zip(sizes, window, given["stride"], given["dilation"], strict=True)
    totals = [
        max((size - 1) // stride * stride + (taps - 1) * gap + 1 - size, 0) for size, taps, stride, gap in geometry
    ]
    return list(amounts) if list(amounts) == [*(x // 2 for x in totals), *(x - x // 2 for x in totals)] else None


def padded(build: Builder, node: Node, amounts: Sequence[int], value: int) -> Node:
    top, left, bottom, right = amounts
    batch, height, width, channels = graphs.shape(node)
    if batch > 1:
        return build(calls.aten.constant_pad_nd.default, node, [0, 0, left, right, top, bottom], value)
    # Three axes have one order in memory, which the kernel cannot mistake.
    flat = calls.viewed(build, node, [height, width, channels])
    result = build(ops.edge.cortex_m.pad.default, flat, [0, top, left, 0], [0, bottom, right, 0], value)
    return calls.viewed(build, result, [1, *graphs.shape(result)])


def added_by(pad: Node) -> tuple[list[int], list[int]]:
    """Gives the amounts before and after each axis of the input. The call has four of each, in memory order."""
    source, before, after, _ = graphs.arguments(pad).values()
    rank = len(graphs.shape(source))
    is_turned = rank == 4 and graphs.value(source).is_contiguous(memory_format=torch.channels_last)
    axes = (0, 3, 1, 2) if is_turned else range(4 - rank, 4)
    return [before[axis] for axis in axes], [after[axis] for axis in axes]
