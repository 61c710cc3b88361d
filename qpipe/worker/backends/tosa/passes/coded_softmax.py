from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, qdq
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_FEW = 16
"""Up to this many classes, a reciprocal needs no second correction."""
_MOST_FOR_BYTES = 64
"""Up to this many classes, 8-bit tables will do. A 16-bit table takes an Ethos-U55 over 6,000 cycles."""
_FRACTION = Encoding(1 / 255, -128, -128, 127, torch.int8)


class CodedSoftmax(Fix):
    """Computes the softmax of a model that came quantized in integers.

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
                softmax = _Softmax(build := Builder(node))
                is_small = softmax.given.dtype == torch.int8 and softmax.count <= _MOST_FOR_BYTES
                factors = softmax.by_8_bit_tables() if is_small else softmax.by_16_bit_tables()
                patterns.annotate(product := build(aten.mul.Tensor, *factors))
                build.replace(product)


def _up_to(peak: float) -> Encoding:
    return Encoding(peak / 32767, 0, -32768, 32767, torch.int16)


class _Softmax:
    """Builds two factors of a softmax: the exponentials, and the reciprocal of their sum."""

    def __init__(self, build: Builder) -> None:
        self._build, self._source, self._axes = build, graphs.source(build.node), [graphs.arguments(build.node)["dim"]]
        self.count, self.given = graphs.shape(build.node)[self._axes[0]], qdq.encoding(self._source)

    def by_8_bit_tables(self) -> tuple[Node, Node]:
        """A table of square roots has twice the precision, and Newton's method gives the reciprocal that too."""
        step = self._step
        roots = self._table(lambda x: (x / 2).exp(), self._differences(replace(self.given, zero_point=127)))
        terms = step(_up_to(1), aten.mul.Tensor, roots, roots)
        total = self._sum(terms, self.count)
        index = self._rounded(total, replace(_FRACTION, scale=self.count / 255))
        factor = self._table(lambda x: x.clamp(min=1).reciprocal(), index)
        for _ in range(1 if self.count <= _FEW else 2):
            product = step(_up_to(2), aten.mul.Tensor, total, step(_up_to(1), aten.mul.Tensor, factor, factor))
            factor = step(_up_to(1), aten.sub.Tensor, step(_up_to(2), aten.add.Tensor, factor, factor), product)
        return terms, factor

    def by_16_bit_tables(self) -> tuple[Node, Node]:
        # A table has an entry at every 128th code, so no difference of 8-bit codes is interpolated.
        step, scale = self._step, self.given.scale / (1 if self.given.dtype == torch.int16 else 128)
        terms = step(_up_to(1), aten.exp.default, self._differences(replace(_up_to(1), scale=scale)))
        factor = step(_up_to(1), aten.reciprocal.default, self._sum(terms, self.count))
        if self.count > _FEW:
            terms = step(_up_to(2), aten.mul.Tensor, terms, factor)
            factor = step(_up_to(8), aten.reciprocal.default, self._sum(terms, 4))
        return terms, factor

    def _differences(self, encoding: Encoding) -> Node:
        peak = self._step(self.given, aten.amax.default, self._source, self._axes, True)
        return self._step(encoding, aten.sub.Tensor, self._source, peak)

    def _sum(self, terms: Node, peak: float) -> Node:
        return self._step(_up_to(peak), aten.sum.dim_IntList, terms, self._axes, True)

    def _table(self, function: Callable[[Tensor], Tensor], argument: Node) -> Node:
        """`tosa-table` makes one of what is not annotated."""
        return self._rounded(self._build.traced(function, argument), _FRACTION)

    def _step(self, encoding: Encoding, operator: Any, *arguments: Any) -> Node:
        patterns.annotate(result := self._build(operator, *arguments))
        return self._rounded(result, encoding)

    def _rounded(self, node: Node, encoding: Encoding) -> Node:
        return self._build.dequantize(self._build.quantize(node, encoding), encoding)
