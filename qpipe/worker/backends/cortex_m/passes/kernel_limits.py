"""Rewrites the calls that CMSIS-NN's kernels would get wrong."""

import math
from collections.abc import Iterator

import torch
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Repaired
from qpipe.worker.backends.cortex_m.limits import SOFTMAX_FRACTION_BITS
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

_CODES = -128, 127, torch.int8


class DepthwisePadding(calls.LimitFix):
    """Pads the input of a depthwise convolution beforehand, where the padding is higher than the window.

    The DSP kernel clears a row of its scratch buffer for each row of padding, and the buffer holds only one window.
    """

    name = "depthwise-padding"
    targets = ("dsp",)
    after = ("long-axis",)  # its pieces may break this limit

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            build = Builder(node)
            source = calls.padded(build, graphs.source(node), call, padding.of(node))
            yield Repaired(node, f"{graphs.value(source).numel():,} more bytes are copied")
            build.replace(calls.again(build, input=source, padding=[0, 0]))


class ExtremumBroadcast(calls.LimitFix):
    """Gives a `minimum` or `maximum` its planes as rows, where one operand has a single value for each plane.

    With `[N, C, 1, 1]` against `[N, C, H, W]`, the C kernel steps twice through the smaller operand for each channel.
    The same bytes as `[N, 1, C, 1]` and `[N, 1, C, H * W]` take another path through it. Nothing is copied.
    """

    name = "extremum-broadcast"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node, call in calls.needing(self.name, module, context):
            yield node
            build, operands = Builder(node), []
            for key in ("self", "other"):
                count, channels, height, width = [1, 1, 1, *call.shapes[key]][-4:]
                operands.append(calls.viewed(build, call.options[key], [count, 1, channels, height * width]))
            build.replace(calls.viewed(build, build(node.target, *operands), graphs.shape(node)))


class LongSoftmax(calls.LimitFix):
    """Computes a softmax of 512 elements or more in float, between the same quantized input and output.

    Where such a row is nearly flat, the C kernel shifts by 32 bits or more, and from 4,096 elements its sum overflows.
    No samples can show that a flat row will never come.
    """

    name = "long-softmax"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            yield Repaired(node, f"it runs in float, with {8 * graphs.value(node).numel():,} bytes for its two tensors")
            build, given, kernels = Builder(node), call.options, ops.edge.cortex_m
            scale = math.ldexp(given["input_multiplier"], given["input_shift"] - 31 - SOFTMAX_FRACTION_BITS)
            scores = build(kernels.dequantize_per_tensor.default, given["input"], scale, 0, *_CODES)
            shares = build(ops.edge.aten._softmax.default, scores, given["dim"], False)
            zero_point = given["output_zero_point"]
            build.replace(build(kernels.quantize_per_tensor.default, shares, 1 / 256, zero_point, *_CODES))


class MatrixTranspose(calls.LimitFix):
    """Transposes a very wide matrix as a tensor of three axes.

    The kernel that swaps the last two axes has 16-bit offsets, which wrap past 9,362 columns on MVE. It also swaps
    them when it is asked to keep their order. Three axes go to the general kernel instead. Nothing more is copied.
    """

    name = "matrix-transpose"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            yield Repaired(node, "it takes the general kernel instead of the one for matrices")
            build, (*batch, rows, columns) = Builder(node), call.shapes["input"]
            matrices = calls.viewed(build, graphs.source(node), [math.prod(batch), rows, columns])
            order = [0, *(1 + axis - len(batch) for axis in call.options["perm"][-2:])]
            build.replace(calls.viewed(build, build(node.target, matrices, order), graphs.shape(node)))


class RowConvolution(calls.LimitFix):
    """Runs a strided convolution over one row as a convolution over one column.

    On MVE, CMSIS-NN has a special kernel for a single row, which every `Conv1d` reaches. With a stride, it fails or
    miscomputes the ends unless the windows fit the row exactly. A row and a column are the same bytes, so the call is
    given as a column, which the general kernel takes. Nothing is copied.
    """

    name = "row-convolution"
    targets = ("mve",)
    after = ("long-axis",)  # its pieces may break this limit

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            yield Repaired(node, "it takes the general kernel instead of the one for a row")
            build, given = Builder(node), dict(call.options)
            given |= {key: _turned(build, given[key]) for key in ("input", "weight")}
            given |= {key: given[key][::-1] for key in ("stride", "padding", "dilation")}
            column = build(node.target, *given.values())
            if min(graphs.shape(column)[1:3]) == 1:
                build.replace(_turned(build, column))
            else:  # padding has made more than one column
                build.replace(build(ops.edge.cortex_m.transpose.default, column, [0, 2, 1, 3]))


def _turned(build: Builder, node: Node) -> Node:
    count, height, width, channels = graphs.shape(node)
    return calls.viewed(build, node, [count, width, height, channels])


class TransposedPadding(calls.LimitFix):
    """Runs a transposed convolution without its padding, and crops the result.

    One C kernel writes a stride of rows for each input row, whatever the output holds. It overwrites the memory
    after the output if the padding is more than the window less the stride. Before CMSIS-NN 8.0.0 it also misplaces
    its rows if the padding is no multiple of the stride. The other kernel fails at a padding of a whole window. A
    window that is lower than the stride gets rows of zeros.
    """

    name = "transposed-padding"
    after = ("long-axis",)  # its pieces may break this limit

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            build, weight = Builder(node), call.options["weight"]
            if call.is_scattered and (missing := call.options["stride"][0] - call.window[0]) > 0:
                stored = Constants(module, context.weights)[weight]
                weight = build.constant(torch.nn.functional.pad(stored, (0, 0, 0, 0, 0, missing)))
            top, left = call.options["padding"]
            kept = left if left < call.window[1] else 0
            result = calls.again(build, weight=weight, padding=[0, kept])
            for axis, start in ((1, top), (2, left - kept)):
                result = calls.cropped(build, result, axis, start, start + graphs.shape(node)[axis])
            yield Repaired(node, f"{graphs.value(node).numel():,} more bytes are copied")
            build.replace(result)
