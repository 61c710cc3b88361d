import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, qdq
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_FEW = 16
"""Up to this many classes, the table of reciprocals is fine enough by itself."""


class CodedSoftmax(Fix):
    """Computes the softmax of a model that came quantized in 16-bit integers.

    TOSA has no softmax, and only a quantizer splits one into operators that it has. These parts need no calibration,
    since their ranges follow from the number of classes.
    """

    name = "coded-softmax"
    point = "converted"
    requires = ("tosa-delegate",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "softmax"):
            if patterns.is_annotated(node) and qdq.has_encoding(graphs.source(node)):
                yield node
                (build := Builder(node)).replace(_softmax(build, node))


def _up_to(peak: float) -> Encoding:
    return Encoding(peak / 32767, 0, -32768, 32767, torch.int16)


def _softmax(build: Builder, node: Node) -> Node:
    def step(encoding: Encoding | None, operator: Any, *arguments: Any) -> Node:
        patterns.annotate(result := build(operator, *arguments))
        return build.dequantize(build.quantize(result, encoding), encoding) if encoding else result

    def reciprocal_of_sum(terms: Node, peak: float, least: float) -> Node:
        total = step(_up_to(peak), aten.sum.dim_IntList, terms, axes, True)
        return step(_up_to(1 / least), aten.reciprocal.default, total)

    source, axes = graphs.source(node), [graphs.arguments(node)["dim"]]
    count, given = graphs.shape(node)[axes[0]], qdq.encoding(source)
    # A table has an entry at every 128th code, so no difference of 8-bit codes is interpolated.
    wide = dataclasses.replace(_up_to(1), scale=given.scale / (1 if given.dtype == torch.int16 else 128))
    peak = step(given, aten.amax.default, source, axes, True)
    shares = step(_up_to(1), aten.exp.default, step(wide, aten.sub.Tensor, source, peak))
    factor = reciprocal_of_sum(shares, count, 1)
    if count > _FEW:
        shares = step(_up_to(2), aten.mul.Tensor, shares, factor)
        factor = reciprocal_of_sum(shares, 4, 0.125)
    return step(None, aten.mul.Tensor, shares, factor)
