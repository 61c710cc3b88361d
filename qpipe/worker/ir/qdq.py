"""Reads and builds Q nodes, which quantize real values to integer codes, and DQ nodes, which dequantize them."""

from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.facts import operators
from qpipe.worker.ir.origins import op_name


@dataclass(frozen=True)
class Encoding:
    """Maps a tensor's codes to `(code - zero_point) * scale`. The fields are a Q's arguments, in order."""

    scale: float
    zero_point: int
    lowest: int
    highest: int
    dtype: torch.dtype

    @property
    def range(self) -> tuple[float, float]:
        """Gives the least and the greatest real value that it can represent."""
        return (self.lowest - self.zero_point) * self.scale, (self.highest - self.zero_point) * self.scale

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """NaN gets the code of zero."""
        codes: torch.Tensor = torch.ops.quantized_decomposed.quantize_per_tensor(values.nan_to_num(), *astuple(self))
        return codes

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes.float() - self.zero_point) * self.scale


def is_quantize(node: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and operators.quantizes(op_name(node))


def is_dequantize(node: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and operators.dequantizes(op_name(node))


def is_conversion(node: object) -> bool:
    return is_quantize(node) or is_dequantize(node)


def has_encoding(node: Node) -> bool:
    """Tells whether a node is a Q or a DQ with one scale for the whole tensor, which is known ahead of time."""
    return is_conversion(node) and op_name(node).endswith("_per_tensor") and not is_dynamic(node)


def is_dynamic(node: Node) -> bool:
    """Tells whether a node is a Q or a DQ whose one scale is computed as the program runs."""
    return is_conversion(node) and op_name(node).endswith("_per_tensor") and isinstance(node.args[1], Node)


def encoding(node: Node) -> Encoding:
    arguments: Any = node.args[1:6]
    return Encoding(*arguments)


def quantizers(module: GraphModule) -> list[Node]:
    """Lists each Q that has an encoding."""
    return [node for node in module.graph.nodes if is_quantize(node) and has_encoding(node)]


def round_trip(source: Node, codes: Encoding, before: Node) -> Node:
    """Inserts a Q of a tensor and a DQ of that, and gives the DQ."""
    decomposed, graph = torch.ops.quantized_decomposed, before.graph
    with graph.inserting_before(before):
        quantized = graph.call_function(decomposed.quantize_per_tensor.default, (source, *astuple(codes)))
        return graph.call_function(decomposed.dequantize_per_tensor.default, (quantized, *astuple(codes)))
