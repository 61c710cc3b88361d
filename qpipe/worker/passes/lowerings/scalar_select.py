"""Choosing between a tensor and a number."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten


class ScalarSelect(Fix):
    """Rewrites `masked_fill`, and `where` with a number, into what the target has in integers.

    The quantizers know `where` only between two tensors. The Ethos-U55 and U65 cannot select at all, so there a
    constant mask becomes a multiplication and an addition.
    """

    name = "scalar-select"
    kind = "lowering"
    point = "float"
    requires = ("integer-only",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        constants = Constants(module)
        for node in graphs.calls(module, "masked_fill", "where"):
            if len(node.args) != 3 or not graphs.is_float(node) or node in constants or context.stays_float(node):
                continue
            operands: Any = node.args
            mask, *choices = (
                (operands[1], operands[2], operands[0]) if graphs.is_call(node, "masked_fill") else operands
            )
            numbers = [x for x in choices if not isinstance(x, Node)]
            if len(numbers) != 1:
                continue
            if not math.isfinite(numbers[0]):
                yield Declined(node, f"{numbers[0]} has no code")
                continue
            build, fills_where_true = Builder(node), choices[0] is numbers[0]
            if "where" in context.target.lacks and mask in constants:
                yield node
                filled = (constants[mask] == fills_where_true).float()
                kept = build(aten.mul.Tensor, choices[fills_where_true], build.constant(1 - filled))
                build.replace(build(aten.add.Tensor, kept, build.constant(filled * numbers[0])))
            elif "masked_fill" in context.target.lacks or node.target is aten.where.ScalarSelf:
                yield node
                number = build.constant(torch.full([1] * len(graphs.shape(node)), float(numbers[0])))
                build.replace(build(aten.where.self, mask, *(x if isinstance(x, Node) else number for x in choices)))
