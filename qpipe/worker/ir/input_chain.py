"""Finds the chain of casts, data movement and arithmetic with constants that follows an input."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.worker.ir import graphs, patterns, sizes
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder, Constants

_MOVES = ("permute", "transpose", "contiguous", "view", "reshape", "flatten", "squeeze", "unsqueeze", "clone")
_PROBE = 1 << 16
"""This is large, so that single precision loses nothing of a small gain beside its offset."""


@dataclass(frozen=True)
class InputChain:
    start: Node
    calls: list[Node]

    @classmethod
    def after(cls, start: Node, constants: Constants) -> Self:
        calls = [start]
        while len(users := graphs.users(calls[-1])) == 1 and _continues(users[0], calls[-1], constants):
            calls.append(users[0])
        return cls(start, calls[1:])

    @property
    def end(self) -> Node:
        return self.calls[-1] if self.calls else self.start

    @property
    def computes(self) -> bool:
        changes = any(not _is_move(node) and not _is_cast(node) for node in self.calls)
        return graphs.is_float(self.end) and (changes or not graphs.is_float(self.start))

    def affine_map(self, constants: Constants) -> tuple[Tensor, Tensor]:
        """Gives the gain and the offset of each element of the result."""

        def result(value: int) -> Tensor:
            x = torch.full(sizes.greatest(graphs.value(self.start)), value, dtype=torch.float32)
            for node in self.calls:
                x = x if _is_cast(node) else _called(node, x, constants)
            return x.double()

        return (result(_PROBE) - result(0)) / _PROBE, result(0)

    def without_arithmetic(self) -> Node:
        """Rebuilds only the data movement. Integers count as codes with a scale of 1, so nothing casts them."""
        result = self.start
        if not graphs.is_float(result):
            limits = torch.iinfo(dtype := graphs.value(result).dtype)
            result = Builder(self.calls[0]).dequantize(result, Encoding(1.0, 0, limits.min, limits.max, dtype))
        for node in filter(_is_move, self.calls):
            result = Builder(node)(node.target, result, *node.args[1:], **node.kwargs)
        return result

    def replace(self, result: Node) -> None:
        for reader in graphs.users(self.end):
            reader.replace_input_with(self.end, result)
        graphs.erase_unread(self.calls)


def _is_move(node: Node) -> bool:
    return graphs.is_call(node, *_MOVES)


def _is_cast(node: Node) -> bool:
    return graphs.is_call(node, "to") and graphs.value(node).dtype == torch.float32


def _continues(node: Node, source: Node, constants: Constants) -> bool:
    if node.op != "call_function" or not all(x is source or x in constants for x in node.all_input_nodes):
        return False
    if graphs.value(source).dtype not in (torch.float32, torch.uint8, torch.int8):
        return False
    if _is_move(node) or _is_cast(node):
        return True
    if not graphs.is_call(node, "batch_norm", "add", "sub", "rsub", "mul", "div", "neg"):
        return False
    if not graphs.is_float(node) or graphs.shape(node) != graphs.shape(source):
        return False
    if graphs.is_call(node, "batch_norm"):
        return patterns.frozen_norm(node, constants) is not None
    if graphs.is_call(node, "div"):
        return node.args[1] is not source and not node.kwargs.get("rounding_mode")
    return node.args[:2] != (source, source)


def _called(node: Node, x: Tensor, constants: Constants) -> Any:
    return graphs.evaluate(node, lambda operand: (constants[operand].detach() if operand in constants else x).clone())
