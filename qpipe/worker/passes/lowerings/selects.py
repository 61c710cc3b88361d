"""Lowers `where`, `masked_fill` and masks to what the target has in integers."""

import math
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.facts.operators import COMPARISONS
from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import eager, graphs, origins, pointwise
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten
_AS_NUMBERS = ("to", "type_as", "mul", "add", "sub", "rsub")
_VIEWS = ("unsqueeze", "squeeze", "view", "reshape", "expand", "slice", "select", "permute", "transpose")
_NOT = ("logical_not", "bitwise_not", "invert")
_JOINS = {
    **dict.fromkeys(("logical_and", "bitwise_and", "and"), aten.minimum.default),
    **dict.fromkeys(("logical_or", "bitwise_or", "or"), aten.maximum.default),
}


class IntegerMask(Fix):
    """Turns an integer tensor of zeros and ones into a mask, where it is used as a real number, as in `x * valid`.

    Casting it would take a float kernel. Any larger value counts as one, as it would in the calibrated range.
    """

    name = "integer-mask"
    kind = "lowering"
    requires = ("integer-only",)
    satisfies = "cpu-fallback"
    exact = False

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        fixed = graphs.constants(module)
        uses = [
            (node, operand)
            for node in graphs.calls(module, *_AS_NUMBERS)
            for operand in node.all_input_nodes
            if graphs.is_float(node) and not context.stays_float(node) and operand not in fixed
            if graphs.is_whole(operand) and not _depends_on_state(operand, fixed)
        ]
        if not uses:
            return
        results = zip(*eager.run(eager.revealing(module, [x for _, x in uses]), context.samples()), strict=True)
        for (node, operand), values in zip(uses, results, strict=True):
            if set(torch.cat([x.unique() for x in values]).tolist()) == {0, 1}:
                yield node
                node.replace_input_with(operand, Builder(node)(aten.gt.Scalar, operand, 0))


def _depends_on_state(node: Node, fixed: Container[Node]) -> bool:
    """A counter may go on to values that the samples never reach."""
    return any(x.op == "get_attr" and x not in fixed for x in graphs.reachable(node, lambda x: x.all_input_nodes))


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
    choice that depends on one tensor alone is left to be one table. A mask that is an input, or that comes from
    integers, picks between the codes of zero and one.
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
            if _is_between_constants(node, constants) and not _compares_reals(mask):
                continue  # `choice-on-codes` has this
            if any(isinstance(x, float) and abs(x) == graphs.INFINITY for x in node.args):
                yield Declined(node, "an infinity has no code")
            else:
                yield node
                _use(mask, Builder(node), constants)


def _mask(node: Node, context: Context) -> Node | None:
    is_choice = graphs.is_call(node, "where", "masked_fill") and "where" in context.target.lacks
    if not (is_choice or graphs.is_call(node, *_AS_NUMBERS)):
        return None
    return next((x for x in node.all_input_nodes if graphs.value(x).dtype == torch.bool), None)


def _is_between_constants(node: Node, constants: Constants) -> bool:
    return graphs.is_call(node, "where") and all(isinstance(x, Node) and x in constants for x in node.args[1:])


def _compares_reals(mask: Node) -> bool:
    if graphs.is_call(mask, *_NOT, *_JOINS):
        return any(map(_compares_reals, mask.all_input_nodes))
    return graphs.is_call(mask, *COMPARISONS) and graphs.is_float(graphs.source(mask))


def _as_number(mask: Node, build: Builder, constants: Constants, where: bool = True) -> Node:
    """Gives a tensor that is one where the mask has a given value, and zero elsewhere."""
    if mask in constants:
        return build.constant((constants[mask] == where).float())
    if not _compares_reals(mask):
        mask, shape = _compared_first(mask, build), [1] * len(graphs.shape(mask))
        return build(aten.where.self, mask, *(build.constant(torch.full(shape, float(x))) for x in (where, not where)))
    if (name := origins.op_name(mask)) in _NOT:
        return _as_number(graphs.source(mask), build, constants, not where)
    if name in _JOINS:
        parts = [_as_number(x, build, constants) for x in mask.all_input_nodes]
        number = build(_JOINS[name], parts[0], parts[-1])
    else:
        left, right = mask.args
        if isinstance(right, Node):
            left, right = build(aten.sub.Tensor, left, right), 0.0
        number = build(aten.to.dtype, build(getattr(aten, name).Scalar, left, right), torch.float32)
    return number if where else build(aten.rsub.Scalar, number, 1.0)


def _compared_first(mask: Node, build: Builder) -> Node:
    """Compares integers before they are moved. An NPU would move them, in a partition that the CPU has to wait for."""
    if graphs.is_call(mask, *_NOT, *_JOINS, *_VIEWS) and not graphs.mutates(mask):
        for part in mask.all_input_nodes:
            mask.replace_input_with(part, _compared_first(part, Builder(mask)))
    elif graphs.is_call(mask, "to") and graphs.is_whole(graphs.source(mask)):
        return _compared_first(build(aten.ne.Scalar, graphs.source(mask), 0), build)
    is_with_a_number = graphs.is_call(mask, *COMPARISONS) and len(mask.all_input_nodes) == 1
    if not (is_with_a_number and graphs.is_call(move := graphs.source(mask), *_VIEWS)) or graphs.mutates(move):
        return mask
    for assertion in [user for user in move.users if user not in graphs.users(move)]:
        move.graph.erase_node(assertion)
    compared = _compared_first(build(mask.target, graphs.source(move), *mask.args[1:]), build)
    return build(move.target, compared, *move.args[1:], **move.kwargs)


def _is_zero(operand: Any, constants: Constants) -> bool:
    return (operand in constants and not constants[operand].any()) if isinstance(operand, Node) else not operand


def _use(mask: Node, build: Builder, constants: Constants) -> None:
    node = build.node
    operands: Any = node.args
    if graphs.is_call(node, "to", "type_as"):
        build.replace(_as_number(mask, build, constants))
    elif graphs.is_call(node, "where", "masked_fill"):
        chosen, other = operands[1:] if graphs.is_call(node, "where") else (operands[2], operands[0])
        share = _as_number(mask, build, constants, where=not _is_zero(chosen, constants))
        if _is_zero(chosen, constants):
            result = build(aten.mul.Tensor, share, other)
        else:
            result = build(aten.mul.Tensor, share, chosen)
            if not _is_zero(other, constants):
                rest = build(aten.mul.Tensor, build(aten.rsub.Scalar, share, 1.0), other)
                result = build(aten.add.Tensor, result, rest)
        is_whole = graphs.shape(result) == graphs.shape(node)
        build.replace(result if is_whole else build(aten.expand.default, result, graphs.shape(node)))
    else:
        node.replace_input_with(mask, _as_number(mask, build, constants))
    for assertion in [user for user in mask.users if graphs.is_call(user, "assert_tensor_metadata")]:
        node.graph.erase_node(assertion)
