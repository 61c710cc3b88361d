"""Checks the invariants of a PyTorch graph that every pass has to keep."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, qdq, sizes


def verify(module: GraphModule, *, has_values: bool = True, has_types: bool = True) -> None:
    """Raises an error that names the first node which breaks an invariant."""
    module.graph.lint()  # each node is defined before its use, and each attribute exists
    for node in module.graph.nodes if has_values else ():
        if node.op == "get_attr" and isinstance(value := graphs.value(node), Tensor):
            stored = graphs.attribute(module, node)
            assert (value.shape, value.dtype) == (stored.shape, stored.dtype), f"{node.name} misdescribes its tensor"
        elif graphs.schema(node) and graphs.schema(node).returns:
            assert "val" in node.meta, f"{node.name} has no shape and type"
            if qdq.is_conversion(node):
                _verify_conversion(node, has_types)


def _verify_conversion(node: Node, has_types: bool) -> None:
    given, operand, result = graphs.arguments(node), graphs.value(graphs.source(node)), graphs.value(node)
    if isinstance(scale := given.get("scale"), float):
        assert 0 < scale < torch.inf, f"{node.name} has the scale {scale}"
        limits = torch.iinfo(given["dtype"])
        assert limits.min <= given["quant_min"] < given["quant_max"] <= limits.max, f"{node.name} exceeds its type"
    if isinstance(operand, Tensor):
        reals, codes = (result, operand) if qdq.is_dequantize(node) else (operand, result)
        is_typed = not has_types or (reals.is_floating_point() and codes.dtype == given["dtype"])
        assert is_typed, f"{node.name} converts {operand.dtype} to {result.dtype}, for codes of {given['dtype']}"
        assert sizes.greatest(operand) == sizes.greatest(result), f"{node.name} has another shape than its operand"
