"""Makes a table of any function, in a backend that makes tables only for a list of operators.

A `softplus` carries the function through partitioning. When the backend comes to fill that operator's table, it is
given the function instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from executorch.backends.arm._passes.insert_table_ops import TableOps
from executorch.exir.dialects._ops import ops
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.errors import StageError
from qpipe.worker.ir import graphs, origins, patterns
from qpipe.worker.ir.rewrite import Builder

_FUNCTION = "qpipe_table"
_THRESHOLD = -12345
"""No model has it, so a carrier is known even if a pass has lost its function."""


def call(build: Builder, argument: Node, function: Callable[[Tensor], Tensor], number: int) -> Node:
    """Each table has its own number, since the backend merges calls with equal arguments."""
    carrier = build(ops.edge.aten.softplus.default, argument, number + 1, _THRESHOLD)
    carrier.meta[_FUNCTION] = lambda values: function(values).nan_to_num()
    patterns.annotate(carrier)
    return carrier


def _is_carrier(node: Node) -> bool:
    return graphs.is_call(node, "softplus") and graphs.arguments(node)["threshold"] == _THRESHOLD


@contextmanager
def filled() -> Iterator[None]:
    built_in = TableOps.__getitem__

    def function(self: Any, node: Node) -> Any:
        return node.meta[_FUNCTION] if _is_carrier(node) else built_in(self, node)

    with mock.patch.object(TableOps, "__getitem__", function):
        yield


def require_delegated(lowered: GraphModule) -> None:
    for node in filter(_is_carrier, graphs.calls(lowered)):
        raise StageError(
            f"the table for {origins.nearest(node)} was not delegated", hint="disable the fix `tosa-table`"
        )
