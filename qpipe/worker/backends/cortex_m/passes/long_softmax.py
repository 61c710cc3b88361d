"""Softmax over rows that are too long for CMSIS-NN's kernel."""

import math
from collections.abc import Iterator

import torch
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.backends.cortex_m.limits import SOFTMAX_FRACTION_BITS
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

_CODES = -128, 127, torch.int8


class LongSoftmax(Fix):
    """Computes a softmax of 512 elements or more in float, from the same codes and to the same codes.

    Where such a row is nearly flat, the C kernel shifts by 32 bits or more, and from 4,096 elements its sum overflows.
    No samples can show that a flat row will never come.
    """

    name = "long-softmax"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "isa-contract"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            yield Repaired(node, f"it runs in float, with {8 * graphs.value(node).numel():,} bytes for its two tensors")
            build, given, kernels = Builder(node), call.options, ops.edge.cortex_m
            scale = math.ldexp(given["input_multiplier"], given["input_shift"] - 31 - SOFTMAX_FRACTION_BITS)
            scores = build(kernels.dequantize_per_tensor.default, given["input"], scale, 0, *_CODES)
            shares = build(ops.edge.aten._softmax.default, scores, given["dim"], False)
            zero_point = given["output_zero_point"]
            build.replace(build(kernels.quantize_per_tensor.default, shares, 1 / 256, zero_point, *_CODES))
