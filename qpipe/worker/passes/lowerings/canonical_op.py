import itertools
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.export import default_decompositions
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, moves, qdq, rewrite
from qpipe.worker.ir.patterns import is_constant_pad
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_NOTHING = ("detach", "alias", "lift_fresh", "positive", "resolve_conj", "resolve_neg", "to", "type_as")
_FALL_APART = (
    aten.unbind.int,
    aten.roll.default,
    aten.repeat_interleave.self_int,
    aten.as_strided_copy.default,
    aten.unfold_copy.default,
)
"""These are annotated, but lowering splits them into parts that are not, or that an NPU does not have."""
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "unbind", "unsafe_chunk", "unsafe_split")
_UNSHARED = ("moveaxis", "movedim")
"""Arm's quantizer gives their results a range of their own, and its lowering leaves their codes as they are."""


class CanonicalOp(Fix):
    """Rewrites operators that the quantizer does not know into equivalents that it does.

    The quantizers know `slice` but not `narrow`, `hardtanh` but not `relu6`, and `mul` but not `multiply`. Anything
    else stays in float on the CPU. There is no list of aliases: PyTorch is asked what each unknown operator consists
    of, and the answer is used if the quantizer knows all of it. Data movement that remains is worked out element by
    element, and becomes slices and a `cat`.
    """

    name = "canonical-op"
    kind = "lowering"
    requires = ("integer-kernels",)
    satisfies = "float-island"
    after = ("reduction",)  # the decompositions use any spelling of an operator

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        fixed, hopeless = graphs.constants(module), set[Any]()
        pending = [node for node in graphs.calls(module) if node not in fixed]
        assembled: list[Node] = []
        while pending:
            node = pending.pop(0)
            if not _is_candidate(node, context, fixed) or node.target in hopeless:
                continue
            build = Builder(node)
            if (result := _rewritten(node, build, context)) is None:
                yield Declined(node, "it has no equivalent in operators that the quantizer knows")
                hopeless |= set() if _moves(node) or graphs.is_call(node, *_NOTHING) else {node.target}
                continue
            if node.users or not graphs.is_call(node, "assert_tensor_metadata"):
                yield node
            assembled += build.made if graphs.is_call(node, "slice_scatter", "select_scatter") else []
            build.replace(result)
            pending[:0] = build.made
        moves.forward_slices(module, assembled)


def _moves(node: Node) -> bool:
    return graphs.moves_data(node) or moves.places_values(node)


def _is_candidate(node: Node, context: Context, fixed: Container[Node]) -> bool:
    if qdq.is_conversion(node) or graphs.is_call(node, "where", "masked_fill"):  # `scalar-select` has the latter two
        return False
    if not (node.all_input_nodes and graphs.schema(node) and graphs.is_float(graphs.source(node))):
        return False
    if context.stays_float(node) or graphs.writes_state(node):
        return False
    if _omits_a_bound(node):
        return True
    if context.target.takes_float:  # then only these cost it anything
        return node.target not in context.annotated and bool(
            graphs.clamp_bounds(node) or _threshold_bounds(node) or graphs.is_call(node, "detach", "alias", *_SPLITS)
        )
    if moves.places_values(node):
        indices = [x for x in node.all_input_nodes if not graphs.is_float(x)]
        return graphs.mutates(node) or all(x in fixed or x.op == "get_attr" for x in indices)
    padded_otherwise = min(graphs.arguments(node)["pad"]) < 0 if is_constant_pad(node) else graphs.is_call(node, "pad")
    refused = graphs.moves_data(node) and graphs.is_call(node, *context.target.lacks)
    return (
        node.target not in context.annotated
        or node.target in _FALL_APART
        or graphs.is_call(node, *_UNSHARED)
        or padded_otherwise
        or refused
        or graphs.is_call(node, "copy")
    )


def _omits_a_bound(node: Node) -> bool:
    """Tracing drops a bound that is the default whole number, and the backends look for both by position."""
    return graphs.is_call(node, "hardtanh") and len(node.args) < 3


def _rewritten(node: Node, build: Builder, context: Context) -> Any:
    source = graphs.source(node)
    if graphs.is_call(node, "assert_tensor_metadata"):
        return source
    if not graphs.is_float(node):
        return None
    if _does_nothing(node):
        return source
    if bounds := graphs.clamp_bounds(node) or _threshold_bounds(node):
        low, high = (None if abs(bound) == graphs.INFINITY else bound for bound in bounds)
        if (low, high) == (0, None):
            return build(aten.relu.default, source)
        if None not in (low, high):
            return build(aten.hardtanh.default, source, low, high)
        return build(aten.clamp.default, source, low, high) if aten.clamp.default in context.annotated else None
    if graphs.mutates(node):
        name, _, overload = getattr(node.target, "__name__", "").partition(".")
        functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        is_replaceable = functional not in (None, node.target) and not any(user > node for user in source.users)
        return build(functional, *node.args, **node.kwargs) if is_replaceable else None
    if graphs.is_call(node, *_SPLITS) and context.target.takes_float:
        return _sliced(node, build)
    if is_constant_pad(node):
        return _cropped(node, build)
    if graphs.is_call(node, "fill") and all(x is source or x.op == "get_attr" for x in node.all_input_nodes):
        fill: Any = node.args[1]
        number = graphs.attribute(build.module, fill) if isinstance(fill, Node) else fill
        return build.constant(torch.full(graphs.shape(node), float(number)))
    return _as_torch_has_it(node, build, context) or (moves.spell_out(node, build) if _moves(node) else None)


def _does_nothing(node: Node) -> bool:
    if graphs.is_call(node, "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
        return not graphs.arguments(node)["train"]
    return graphs.is_call(node, *_NOTHING) and graphs.value(node).dtype == graphs.value(graphs.source(node)).dtype


def _threshold_bounds(node: Node) -> tuple[float, float] | None:
    given = graphs.arguments(node) if graphs.is_call(node, "threshold") else None
    return (float(given["value"]), graphs.INFINITY) if given and given["threshold"] == given["value"] else None


def _sliced(node: Node, build: Builder) -> list[Node] | None:
    """Turns a split into slices, if its axis has a fixed size."""
    source, axis = graphs.source(node), graphs.arguments(node)["dim"]
    parts, is_unbound = graphs.value(node), graphs.is_call(node, "unbind")
    lengths = [1 if is_unbound else part.shape[axis] for part in parts]
    needed = graphs.shape(source) if is_unbound else lengths
    if not all(isinstance(x, int) and x for x in needed) or sum(lengths) != graphs.shape(source)[axis]:
        return None
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    slices = [build(aten.slice.Tensor, source, axis % len(graphs.shape(source)), *pair) for pair in bounds]
    return [build.reshape(x, part.shape) for x, part in zip(slices, parts, strict=True)] if is_unbound else slices


def _cropped(node: Node, build: Builder) -> Node:
    """Turns negative padding into a slice."""
    given, result = graphs.arguments(node), graphs.source(node)
    for axis, (before, after) in enumerate(zip(given["pad"][::2], given["pad"][1::2], strict=True), 1):
        if min(before, after) < 0:
            end = graphs.shape(result)[-axis] + min(0, after)
            result = build(aten.slice.Tensor, result, -axis, max(0, -before), end)
    amounts = [max(0, amount) for amount in given["pad"]]
    return build(aten.pad.default, result, amounts, "constant", given["value"]) if any(amounts) else result


def _as_torch_has_it(node: Node, build: Builder, context: Context) -> Any:
    """Inlines PyTorch's own trace of a call, if that is one known operator or a sequence of known data movements."""
    if not all(isinstance(graphs.value(x), torch.Tensor) for x in node.all_input_nodes):
        return None
    tables = [None, default_decompositions().materialize()] if graphs.moves_data(node) else [None]
    for table in tables:
        parts = graphs.calls(traced := rewrite.trace(node, table))
        known = all(part.target in context.annotated and part.target is not node.target for part in parts)
        if known and (len(parts) == 1 or all(map(graphs.moves_data, parts))) and not any(map(graphs.mutates, parts)):
            return build.inline(traced, node.all_input_nodes)
    return None
