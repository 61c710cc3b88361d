"""Reads and replaces the weights of a quantized layer, which are integer codes behind a DQ."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.rewrite import Builder, Constants


@dataclass(frozen=True)
class Coded:
    """Holds a symmetric weight, which has one scale or one for each item of its first axis."""

    dequantize: Node
    codes: Tensor
    scales: Tensor
    """Each item has one here, even if the weight has a single scale."""

    @classmethod
    def behind(cls, node: object, constants: Constants) -> Self | None:
        if not (isinstance(node, Node) and qdq.is_dequantize(node) and node in constants):
            return None
        codes = constants[graphs.source(node)]
        if qdq.has_encoding(node):
            scale, zero_point = qdq.encoding(node).scale, qdq.encoding(node).zero_point
            return None if zero_point else cls(node, codes, torch.full(codes.shape[:1], scale, dtype=torch.float64))
        given = graphs.arguments(node)
        if given.get("axis") != 0 or (given["zero_points"] and constants[given["zero_points"]].any()):
            return None
        return cls(node, codes, constants[given["scales"]])

    def put(self, layer: Node, codes: Tensor, kept: Tensor | None = None) -> None:
        """Gives a layer other codes. `kept` says which items of the first axis they are, if not all."""
        build, arguments = Builder(layer, like=self.dequantize), list(self.dequantize.args)
        arguments[0] = build.constant(codes)
        if kept is not None and not qdq.has_encoding(self.dequantize):
            arguments[1] = build.constant(self.scales[kept])
            if isinstance(zero_points := arguments[2], Node):
                arguments[2] = build.constant(torch.zeros(len(codes), dtype=graphs.value(zero_points).dtype))
        layer.replace_input_with(self.dequantize, build(self.dequantize.target, *arguments, **self.dequantize.kwargs))
