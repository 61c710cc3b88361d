import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.facts.operators import CHOICES, COMPARISONS
from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, origins, qdq
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_ALWAYS_ON_CPU = ("argmin", "topk")


class ChoiceOnCodes(Fix):
    """Runs `argmax`, `topk`, a comparison or a lookup of rows on the quantized integers, where only the CPU has it.

    Quantizing keeps the order of values, so the result is the same, and firmware needs no float kernel for it. A number
    that a tensor is compared with is quantized too; ExecuTorch's Cortex-M backend would leave it as it is.
    """

    name = "choice-on-codes"
    kind = "lowering"
    point = "converted"
    requires = ("microcontroller",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, *(CHOICES if context.target.chooses_on_cpu else _ALWAYS_ON_CPU)):
            source = graphs.source(node)
            if not (qdq.is_dequantize(source) and qdq.has_encoding(source)) or context.stays_float(node):
                continue
            build = Builder(node)
            if origins.op_name(node) in COMPARISONS:
                result = None if _is_within_a_table(node) else _compared(node, build)
            else:
                result = _picked(node, build)
            if result:
                yield node
                build.replace(result)
                for values in filter(qdq.is_dequantize, build.made):
                    _give_out_directly(values)


def _is_within_a_table(mask: Node) -> bool:
    """The quantizer has not seen a comparison that is part of a lookup table, and so has left no mark on it."""
    return "custom" not in mask.meta


def _give_out_directly(values: Node) -> None:
    """Makes quantized values the output themselves. Rounding them again would be a delegate of its own."""
    for quantize in list(filter(qdq.is_quantize, values.users)):
        for rounded in quantize.users:
            values.graph.output_node().replace_input_with(rounded, values)


def _picked(node: Node, build: Builder) -> Any:
    source = graphs.source(node)
    encoding = qdq.encoding(source)
    result = build(node.target, graphs.source(source), *node.args[1:], **node.kwargs)
    if graphs.is_call(node, "topk"):
        return [build.dequantize(build(operator.getitem, result, 0), encoding), build(operator.getitem, result, 1)]
    return build.dequantize(result, encoding) if graphs.is_float(node) else result


def _compared(node: Node, build: Builder) -> Node | None:
    name, source = origins.op_name(node), graphs.source(node)
    codes, encoding = graphs.source(source), qdq.encoding(source)
    other: Any = node.args[1]
    if isinstance(other, Node):
        is_alike = qdq.has_encoding(other) and qdq.is_dequantize(other) and qdq.encoding(other) == encoding
        return build(node.target, codes, graphs.source(other)) if is_alike else None
    every = torch.arange(encoding.lowest, encoding.highest + 1)
    holds = getattr(torch, name)(encoding.decode(every), other)
    if name in ("eq", "ne") and holds.any() and not holds.all():
        code = every[holds == (name == "eq")][0]
    elif not holds.any():
        name, code = "lt", every[0]
    elif holds[-1]:
        name, code = "ge", every[holds][0]
    else:
        name, code = "le", every[holds][-1]
    # As a tensor, so that `kernel-dtype` can tell it from a real number.
    return build(getattr(aten, name).Tensor, codes, build.constant(code.to(encoding.dtype).view(1)))
