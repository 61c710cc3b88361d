"""Computes the same codes with the kernels of an older ExecuTorch. Images are NHWC here."""

import functools
import math
from collections.abc import Iterator, Mapping

import torch
from executorch.exir import memory
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.targets import releases
from qpipe.targets.cortex_m import CMSIS_NN
from qpipe.worker.backends.cortex_m import contract
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

_POOL_WEIGHT = 64
"""A sum has to be so much larger than its mean that the first of the kernel's two roundings decides nothing."""
_LARGEST_POOL = (1 << 31) // (128 * _POOL_WEIGHT) - 1


class OlderKernels(Fix):
    """Replaces what the ExecuTorch release of `target.runtime` lacks with calls that give the same codes.

    Uneven padding becomes a pad of its own, a lookup table an `index`, and the bounds of an addition a `clamp`. Where
    an older average pool fails, which is on a core with DSP instructions and no MVE, a convolution takes its place.
    """

    name = "older-kernels"
    kind = "lowering"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "missing-kernels"
    essential = True
    after = ("lookup-table", "kernel-padding", "row-tiling")
    before = ("long-axis", "row-convolution")

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        pools = ("quantized_avg_pool2d_nhwc",) if "dsp" in context.traits else ()
        indexed = functools.partial(_indexed, context.weights)
        for names, since, rewrite in (
            (padding.CONVOLUTIONS, contract.UNEVEN_PADDING, _padded_first),
            (("quantized_activation",), contract.NEW_KERNELS["quantized_activation"], indexed),
            (pools, CMSIS_NN.new_arguments["quantized_avg_pool2d"]["scratch"], _convolved),
            (("quantized_add",), CMSIS_NN.new_arguments["quantized_add"]["activation_min"], _clamped),
            (("pad",), contract.CHANNELS_LAST_PAD, _padded_in_order),
        ):
            for node in graphs.calls(module, *names) if names and not context.target.has_release(since) else ():
                if result := rewrite(build := Builder(node), node):
                    yield Repaired(node, f"its own kernel needs ExecuTorch {releases.text(since)}")
                    build.replace(result)


def _padded_first(build: Builder, node: Node) -> Node | None:
    given, amounts = graphs.arguments(node), padding.of(node)
    if len(given["padding"]) < 4:
        return None
    if amounts[:2] == amounts[2:]:
        return calls.again(build, padding=amounts[:2])
    return calls.again(
        build, input=padding.padded(build, given["input"], amounts, -given["input_offset"]), padding=[0, 0]
    )


def _indexed(weights: Mapping[str, torch.Tensor], build: Builder, node: Node) -> Node:
    """Negative indices count from the end, so the table's halves change places."""
    codes, table = graphs.arguments(node).values()
    table = build.constant(Constants(build.module, weights)[table].roll(128))
    wide = build(ops.edge.dim_order_ops._to_dim_order_copy.default, codes, dtype=torch.int32, dim_order=_order(codes))
    return build(calls.aten.index.Tensor, table, [wide])


def _order(node: Node) -> list[int]:
    return list(range(len(graphs.shape(node))))


def mean_rescale(count: int) -> tuple[int, int]:
    """Gives the multiplier and the shift that turn a weighted sum of so many codes into their mean."""
    fraction, shift = math.frexp(1 / (count * _POOL_WEIGHT))
    return round(math.ldexp(fraction, 31)), shift


def _convolved(build: Builder, node: Node) -> Node | None:
    """Each channel becomes a picture of its own, since a depthwise kernel's scratch would hold them all."""
    given = graphs.arguments(node)
    window = list(given["kernel_size"])
    if any(given["padding"]) or given["ceil_mode"] or math.prod(window) > _LARGEST_POOL:
        return None
    (batch, height, width, channels), (_, rows, columns, _) = graphs.shape(given["input"]), graphs.shape(node)
    planes = _swapped(build, given["input"], [batch, height * width, channels])
    # A whole picture is one pixel of many channels, which is the fastest way through the kernel.
    is_global = window == [height, width]
    picture, taps = ([1, 1, height * width],) * 2 if is_global else ([height, width, 1], [*window, 1])
    multiplier, shift = (build.constant(torch.tensor([x], dtype=torch.int32)) for x in mean_rescale(math.prod(window)))
    means = build(
        ops.edge.cortex_m.quantized_conv2d_nhwc.default,
        calls.viewed(build, planes, [batch * channels, *picture]),
        build.constant(torch.full([1, *taps], _POOL_WEIGHT, dtype=torch.int8)),
        build.constant(torch.zeros(1, dtype=torch.int32)),
        [1, 1] if is_global else list(given["stride"]),
        *([0, 0], [1, 1], 0, 0, multiplier, shift, -128, 127),
        build(memory.alloc, *given["scratch"].args),
    )
    return calls.viewed(build, _swapped(build, means, [batch, channels, rows * columns]), graphs.shape(node))


def _swapped(build: Builder, node: Node, shape: list[int]) -> Node:
    """Views a tensor as matrices, and transposes them."""
    if 1 in shape[1:]:
        return node
    return build(ops.edge.cortex_m.transpose.default, calls.viewed(build, node, shape), [0, 2, 1])


def _clamped(build: Builder, node: Node) -> Node | None:
    given = graphs.arguments(node)
    if (bounds := (given["activation_min"], given["activation_max"])) == (-128, 127):
        return None
    return build(calls.aten.clamp.default, calls.again(build, activation_min=-128, activation_max=127), *bounds)


def _padded_in_order(build: Builder, node: Node) -> Node | None:
    source, _, _, value = graphs.arguments(node).values()
    if len(graphs.shape(source)) != 4 or not graphs.value(source).is_contiguous(memory_format=torch.channels_last):
        return None
    before, after = padding.added_by(node)
    if graphs.shape(node)[0] > 1:
        amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
        return build(calls.aten.constant_pad_nd.default, source, amounts, value)
    flat = calls.viewed(build, source, graphs.shape(source)[1:])  # three axes have only one order
    return calls.viewed(build, build(node.target, flat, before, after, value), graphs.shape(node))
