"""Mends two of the passes that Arm's quantizer begins with, which take every buffer for a constant.

One would narrow an int64 buffer to 32 bits, so a long count would wrap. The other fails on `buffer > 0`.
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

from qpipe.worker.ir import graphs, pointwise

Transform = Callable[[GraphModule], GraphModule]
_narrow_all = InsertInt32CastsAfterInt64PlaceholdersPass._insert_placeholder_i64_to_i32_casts
_replace_number = ReplaceScalarWithTensorByProfilePass.get_replacement


def respected(transform: Transform) -> Transform:
    """Wraps a quantizer's `transform_for_annotation`."""

    def wrapped(module: GraphModule) -> GraphModule:
        state = list(map(module.get_buffer, graphs.written_buffers(module)))

        def narrow(own: Any, traced: GraphModule) -> bool:
            buffers = filter(graphs.is_whole, traced.graph.find_nodes(op="get_attr"))
            readers = {x: list(x.users) for x in buffers if _is_among(graphs.attribute(traced, x), state)}
            has_changed: bool = _narrow_all(own, traced)
            for buffer, users in readers.items():
                for cast in buffer.users.keys() - users:
                    cast.replace_all_uses_with(buffer)
                    _narrow_indices(buffer, cast)
            return has_changed

        with (
            mock.patch.object(InsertInt32CastsAfterInt64PlaceholdersPass, _narrow_all.__name__, narrow),
            mock.patch.object(ReplaceScalarWithTensorByProfilePass, _replace_number.__name__, _with_a_tensor),
        ):
            return transform(module)

    return wrapped


def _is_among(tensor: Tensor, buffers: list[Tensor]) -> bool:
    """Tracing gives a buffer several names."""
    return any(tensor.dtype == x.dtype and tensor.is_set_to(x) for x in buffers)


def _narrow_indices(buffer: Node, cast: Node) -> None:
    """An index fits in 32 bits, and the quantizer knows no pick by a wider one."""
    convert: Any = cast.target
    for count in graphs.reachable(buffer, lambda node: [x for x in node.users if x is not cast and graphs.is_whole(x)]):
        for pick in [x for x in count.users if graphs.is_float(x) and not pointwise.is_elementwise(x)]:
            with buffer.graph.inserting_before(pick):
                index = buffer.graph.call_function(convert, (count,), {"dtype": torch.int32})
            index.meta = pick.meta | {"val": graphs.value(count).int()}
            pick.replace_input_with(count, index)


def _with_a_tensor(own: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Any) -> Any:
    """A buffer comes as the tensor itself, where any other operand is a proxy."""
    first, number, *rest = args
    if not isinstance(first, Tensor):
        return _replace_number(own, operator, args, kwargs, meta)
    full = ExportPass.call_operator(own, torch.ops.aten.full.default, ((1,), number), {"dtype": first.dtype}, meta)
    return ExportPass.call_operator(own, own.scalar_to_tensor_ops[operator], (first, full, *rest), kwargs, meta)
