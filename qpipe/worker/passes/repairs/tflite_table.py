from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, integers, lookups, qdq
from qpipe.worker.ir.rewrite import Builder

_HALF = 1 << 15
"""A 16-bit fraction has this for 1."""


class TfliteTable(Fix):
    """Gives an 8-bit activation from a .tflite file the codes of TFLite's kernel, with a table.

    Its hard swish, its leaky ReLU and its change of scale round several times, so some of their results are a code
    from the nearest. The layers after them would make more of that.
    """

    name = "tflite-table"
    point = "converted"
    requires = ("integer-only",)
    satisfies = "export-mismatch"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for quantize in qdq.quantizers(module) if context.rounds_twice else ():
            node = graphs.source(quantize)
            source = graphs.source(node) if graphs.is_call(node, "hardswish", "leaky_relu") else node
            if not (qdq.is_dequantize(source) and qdq.has_encoding(source)):
                continue
            before, after = qdq.encoding(source), qdq.encoding(quantize)
            if before.dtype == after.dtype == torch.int8 and (node is not source or before.scale != after.scale):
                yield node
                steps = torch.arange(-128, 128) - before.zero_point
                results = _on_steps(node, steps, before.scale, after.scale) * after.scale
                build = Builder(quantize, like=node)
                quantize.update_arg(0, build(lookups.lookup, source, before.scale, int(steps[0]), results.tolist()))


def _on_steps(node: Node, steps: Tensor, before: float, after: float) -> Tensor:
    """Takes and gives codes less their zero points. The activations divide their scales in single precision."""
    if graphs.is_call(node, "hardswish"):
        return _hard_swish(steps, np.float32(before) / 128, after)
    if not graphs.is_call(node, "leaky_relu"):
        return integers.rescaled(steps, before / after, twice=True)
    slopes = np.float32(before) * np.array([graphs.arguments(node)["negative_slope"], 1], np.float32)
    below, above = (integers.rescaled(steps, float(x / np.float32(after)), twice=True) for x in slopes)
    return torch.where(steps < 0, below, above)


def _hard_swish(steps: Tensor, fine: np.float32, after: float) -> Tensor:
    """Multiplies the input by a gate in 16-bit fractions. `fine` is the scale of steps that are 7 bits further left."""

    def scaled(values: Tensor, multiplier: int) -> Tensor:
        return (values * min(multiplier + _HALF >> 16, _HALF - 1) + _HALF // 2) >> 15

    def shifted(values: Tensor, left: int) -> Tensor:
        if left >= 0:
            return (values << left).clamp(-_HALF, _HALF - 1)
        return values.sign() * ((values.abs() + (1 << -left - 1)) >> -left)

    multiplier, shift = integers.multiplier_and_shift(float(fine / np.float32(3 / _HALF)))
    early = max(30 - shift, 0)  # all but one bit of a shift to the left
    gate = (shifted(scaled(shifted(steps << 7, early), multiplier), 31 - shift - early) + _HALF) >> 1
    multiplier, shift = integers.multiplier_and_shift(float(fine / np.float32(after)))
    return shifted((gate * scaled(steps << 7, multiplier)).div(_HALF, rounding_mode="trunc"), 31 - shift)
