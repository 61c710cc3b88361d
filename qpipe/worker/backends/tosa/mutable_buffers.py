"""Mends two of the passes that Arm's quantizer begins with, which take every buffer for a constant.

One would narrow every int64 buffer and input to 32 bits, so a long count would wrap.
The other fails on `buffer > 0`.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from executorch.backends.arm._passes import (
    InsertInt32CastsAfterInt64PlaceholdersPass,
    ReplaceScalarWithTensorByProfilePass,
)
from executorch.exir.pass_base import ExportPass
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, handovers, pointwise

Transform = Callable[[GraphModule], GraphModule]
_narrow_all = InsertInt32CastsAfterInt64PlaceholdersPass._insert_placeholder_i64_to_i32_casts
_replace_number = ReplaceScalarWithTensorByProfilePass.get_replacement


def respected(transform: Transform) -> Transform:
    """Wraps a quantizer's `transform_for_annotation`."""

    def wrapped(module: GraphModule) -> GraphModule:
        with (
            mock.patch.object(InsertInt32CastsAfterInt64PlaceholdersPass, _narrow_all.__name__, _narrow),
            mock.patch.object(ReplaceScalarWithTensorByProfilePass, _replace_number.__name__, _with_a_tensor),
        ):
            return transform(module)

    return wrapped


def _narrow(own: Any, traced: GraphModule) -> bool:
    readers = {x: list(x.users) for x in _counters(traced)}
    has_changed: bool = _narrow_all(own, traced)
    for counter, users in readers.items():
        for cast in counter.users.keys() - users:
            cast.replace_all_uses_with(counter)
            traced.graph.erase_node(cast)
            _narrow_indices(counter, cast.target)
    return has_changed


def _counters(module: GraphModule) -> list[Node]:
    """Lists the integers that need all their bits: state, and inputs that are more than an index or a mask."""
    stored, written = module.graph.find_nodes(op="get_attr"), graphs.written_buffers(module)
    buffers = [graphs.attribute(module, x) for x in stored if x.target in written]
    return [
        *(x for x in stored if graphs.is_whole(x) and _is_among(graphs.attribute(module, x), buffers)),
        *(x for node in handovers.calls(module) for x in node.all_input_nodes if x.op != "call_function"),
        *(x for x in filter(graphs.is_whole, graphs.inputs(module)) if any(map(_is_an_amount, _computed_from(x)))),
    ]


def _is_among(tensor: Tensor, buffers: list[Tensor]) -> bool:
    """Tracing gives a buffer several names."""
    return any(tensor.dtype == x.dtype and tensor.is_set_to(x) for x in buffers)


def _computed_from(start: Node) -> list[Node]:
    return graphs.reachable(start, lambda node: [x for x in node.users if x.op != "output" and graphs.is_whole(x)])


def _is_an_amount(count: Node) -> bool:
    """Tells whether it becomes a real number, as a timestamp would, or is an output of 64 bits."""
    is_wide = graphs.value(count).dtype == torch.int64
    return is_wide and any(x.op == "output" or (graphs.is_float(x) and not _is_a_pick(x)) for x in count.users)


def _is_a_pick(node: Node) -> bool:
    return node.op != "output" and graphs.is_float(node) and not pointwise.is_elementwise(node)


def _narrow_indices(counter: Node, convert: Any) -> None:
    """An index fits in 32 bits, and the quantizer knows no pick by a wider one."""
    for count in _computed_from(counter):
        for pick in list(filter(_is_a_pick, count.users)):
            with counter.graph.inserting_before(pick):
                index = counter.graph.call_function(convert, (count,), {"dtype": torch.int32})
            index.meta = pick.meta | {"val": graphs.value(count).int()}
            pick.replace_input_with(count, index)


def _with_a_tensor(own: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Any) -> Any:
    """A buffer comes as the tensor itself, where any other operand is a proxy."""
    first, number, *rest = args
    if not isinstance(first, Tensor):
        return _replace_number(own, operator, args, kwargs, meta)
    full = ExportPass.call_operator(own, torch.ops.aten.full.default, ((1,), number), {"dtype": first.dtype}, meta)
    return ExportPass.call_operator(own, own.scalar_to_tensor_ops[operator], (first, full, *rest), kwargs, meta)
