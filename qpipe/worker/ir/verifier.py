"""Checks the invariants of a PyTorch graph that every pass has to keep."""

import torch
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, qdq


def verify(module: GraphModule, *, has_values: bool = True) -> None:
    """Raises an `AssertionError` that names the first node which breaks an invariant."""
    module.graph.lint()
    for node in filter(graphs.schema, graphs.calls(module)) if has_values else ():
        assert "val" in node.meta or not graphs.schema(node).returns, f"{node.name} has no shape and type"
        if qdq.is_conversion(node):
            _verify_conversion(node)


def _verify_conversion(node: Node) -> None:
    given, operand = graphs.arguments(node), graphs.value(graphs.source(node))
    if isinstance(scale := given.get("scale"), float):
        assert 0 < scale < torch.inf, f"{node.name} has the scale {scale}"
        limits = torch.iinfo(given["dtype"])
        assert limits.min <= given["quant_min"] < given["quant_max"] <= limits.max, f"{node.name} exceeds its type"
    if isinstance(operand, torch.Tensor):
        takes_codes = graphs.is_float(node)
        assert operand.is_floating_point() != takes_codes, f"{node.name} converts a tensor of {operand.dtype}"
