"""Lowers `where`, `masked_fill` and masks to what the target has in integers."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.facts.operators import COMPARISONS
from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, origins, pointwise
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten
_NOT = ("logical_not", "bitwise_not", "invert")
_JOINS = {
    **dict.fromkeys(("logical_and", "bitwise_and", "and"), aten.minimum.default),
    **dict.fromkeys(("logical_or", "bitwise_or", "or"), aten.maximum.default),
}


class ScalarSelect(Fix):
    """Rewrites `masked_fill`, and `where` with a number, into what the target has in integers.

    The quantizers know `where` only between two tensors. The Ethos-U55 and U65 cannot select at all, so there a
    constant mask becomes a multiplication and an addition.
    """

    name = "scalar-select"
    kind = "lowering"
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


class TensorSelect(Fix):
    """Computes a mask as zeros and ones, and `where` as two multiplications and an addition.

    Two tensors are compared by the sign of their difference, which takes a lookup table. The Ethos-U55 and U65 need all
    of that, since they can neither compare nor select. Other targets need it for a mask that is used as a number. A
    choice that depends on one tensor alone is left to be one table.
    """

    name = "tensor-select"
    kind = "lowering"
    requires = ("integer-only",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        readers = [node for node in graphs.calls(module) if graphs.is_float(node) and _mask(node, context)]
        if not readers:
            return
        constants = Constants(module)
        tabled = {node for function in pointwise.functions(module, bool, constants) for node in function.calls}
        for node in readers:
            mask = _mask(node, context)
            assert mask
            if node in tabled or node in constants or context.stays_float(node):
                continue
            if (number := _as_number(mask, build := Builder(node), constants)) is None:
                yield Declined(node, "its mask does not come from comparing real values")
            elif any(isinstance(x, float) and abs(x) == graphs.INFINITY for x in node.args):
                yield Declined(node, "an infinity has no code")
            else:
                yield node
                _use(number, mask, build)


def _mask(node: Node, context: Context) -> Node | None:
    is_choice = graphs.is_call(node, "where", "masked_fill") and "where" in context.target.lacks
    if not (is_choice or graphs.is_call(node, "to", "type_as", "mul", "add", "sub")):
        return None
    return next((x for x in node.all_input_nodes if graphs.value(x).dtype == torch.bool), None)


def _as_number(mask: Node, build: Builder, constants: Constants) -> Node | None:
    if mask in constants:
        return build.constant(constants[mask].float())
    if mask.op != "call_function":
        return None
    if (name := origins.op_name(mask)) in COMPARISONS and graphs.is_float(graphs.source(mask)):
        left, right = mask.args
        if isinstance(right, Node):
            left, right = build(aten.sub.Tensor, left, right), 0.0
        return build(aten.to.dtype, build(getattr(aten, name).Scalar, left, right), torch.float32)
    if name not in (*_NOT, *_JOINS):
        return None
    parts = [_as_number(x, build, constants) for x in mask.all_input_nodes]
    if None in parts:
        return None
    return build(aten.rsub.Scalar, parts[0], 1.0) if name in _NOT else build(_JOINS[name], parts[0], parts[-1])


def _use(number: Node, mask: Node, build: Builder) -> None:
    node = build.node
    operands: Any = node.args
    if graphs.is_call(node, "to", "type_as"):
        build.replace(number)
    elif graphs.is_call(node, "where", "masked_fill"):
        chosen, other = operands[1:] if graphs.is_call(node, "where") else (operands[2], operands[0])
        weighted = (number, chosen), (build(aten.rsub.Scalar, number, 1.0), other)
        terms = [build(aten.mul.Tensor, share, x) for share, x in weighted if isinstance(x, Node) or x]
        result = build(aten.add.Tensor, *terms) if len(terms) == 2 else terms[0]
        is_whole = graphs.shape(result) == graphs.shape(node)
        build.replace(result if is_whole else build(aten.expand.default, result, graphs.shape(node)))
    else:
        node.replace_input_with(mask, number)
    for assertion in [user for user in mask.users if graphs.is_call(user, "assert_tensor_metadata")]:
        node.graph.erase_node(assertion)
