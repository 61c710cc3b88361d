"""Keeps a quantized file's scales, as the Q and DQ nodes that a quantizer would have left.

Operators are traced on real values, so that they serve float and quantized files alike. Constants get their codes back
at the end, once they have been folded into the layouts that PyTorch has.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # which defines Q and DQ
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import Node

from qpipe.facts.model import Codes
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder

ACTIVATION_TYPES = ("int8", "uint8", "int16")
decomposed: Any = torch.ops.quantized_decomposed


@dataclass(frozen=True)
class Scales:
    """Says how a file encodes a tensor. Each array has one element, or one for each channel."""

    dtype: str
    scales: NDArray[Any]
    zero_points: NDArray[Any]

    def __post_init__(self) -> None:
        limits = np.iinfo(self.dtype)
        is_within = (limits.min <= self.zero_points) & (self.zero_points <= limits.max)
        if not (np.all((self.scales > 0) & (self.scales < math.inf)) and is_within.all()):
            raise ValueError("a scale or a zero point is out of range")

    def decoded(self, codes: NDArray[Any], axis: int) -> NDArray[Any]:
        scales, zero_points = self._along(axis, codes.ndim)
        return np.asarray((codes - zero_points) * scales)

    def encoded(self, values: NDArray[Any], axis: int) -> NDArray[Any]:
        (scales, zero_points), limits = self._along(axis, values.ndim), np.iinfo(self.dtype)
        return np.asarray(((values / scales).round() + zero_points).clip(limits.min, limits.max), self.dtype)

    def _along(self, axis: int, rank: int) -> tuple[NDArray[Any], NDArray[Any]]:
        along = axis % rank if rank > 1 else 0  # old converters give a bias the axis of its weights
        shape = [-1 if at == along else 1 for at in range(rank)] if self.scales.size > 1 else []
        return self.scales.reshape(shape), np.resize(self.zero_points, self.scales.size).astype(float).reshape(shape)

    @property
    def codes(self) -> Codes | None:
        """An activation has one scale, and one of the types that targets compute with."""
        if self.scales.size != 1 or self.dtype not in ACTIVATION_TYPES:
            return None
        return Codes(dtype=self.dtype, scale=self.scales.item(), zero_point=int(self.zero_points.sum()))


def encoding(codes: Codes) -> Encoding:
    """Targets compute with signed codes."""
    limits = torch.iinfo(dtype := torch.int16 if codes.dtype == "int16" else torch.int8)
    return Encoding(codes.scale, codes.zero_point - 128 * (codes.dtype == "uint8"), limits.min, limits.max, dtype)


def rounded(x: Tensor, codes: Codes) -> Tensor:
    own = astuple(encoding(codes))
    result: Tensor = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *own), *own)
    return result


def encoded(x: Tensor, codes: Codes | None) -> NDArray[Any]:
    """Gives a tensor as the file's own runtime takes it."""
    if not codes:
        return x.numpy()
    return np.asarray(encoding(codes).encode(x).int().numpy() + 128 * (codes.dtype == "uint8"), codes.dtype)


def decoded(array: NDArray[Any], codes: Codes | None) -> Tensor:
    x = torch.tensor(array)
    return (x.float() - codes.zero_point) * codes.scale if codes else x.float() if x.is_floating_point() else x


def restore(node: Node, candidates: Iterable[Scales]) -> None:
    """Gives codes to each of a call's constants that one of these encodings holds exactly."""
    given, build = graphs.arguments(node), Builder(node)
    is_layer = graphs.is_call(node, *patterns.WEIGHTED)
    axis = int(graphs.is_call(node, "conv_transpose1d", "conv_transpose2d"))
    for operand in [given["weight"]] if is_layer else node.all_input_nodes:
        if operand.op == "get_attr" and graphs.is_float(operand) and not graphs.mutates(node):
            values = graphs.attribute(build.module, operand)
            coded = (_dequantized(build, values, x, axis) for x in candidates if is_layer or x.codes)
            if found := next(filter(None, coded), None):
                node.replace_input_with(operand, found)


def _dequantized(build: Builder, values: Tensor, stored: Scales, axis: int) -> Node | None:
    scales = torch.tensor(stored.scales)
    if len(scales) > 1 and (values.dim() <= axis or len(scales) != values.shape[axis]):
        return None
    shape = [-1 if at == axis else 1 for at in range(values.dim())] if len(scales) > 1 else []
    steps = values.double() / scales.view(shape)
    if stored.dtype not in ACTIVATION_TYPES or (steps - steps.round()).abs().max() > 0.01:
        return None
    if steps.min().round() >= -128 and steps.max().round() <= 127 and values.dim() > 1 and stored.dtype != "int16":
        return build.dequantized(steps.round().to(torch.int8), scales, axis)
    if not stored.codes:
        return None
    own = encoding(stored.codes)
    is_held = (
        own.lowest <= (steps + own.zero_point).min().round() <= (steps + own.zero_point).max().round() <= own.highest
    )
    return build.dequantize(build.constant(own.encode(values)), own) if is_held else None
