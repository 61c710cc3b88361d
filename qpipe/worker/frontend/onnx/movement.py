"""Holds ONNX's operators that only move data, or that make shapes and constants."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qpipe.worker.frontend.imported import indexing
from qpipe.worker.frontend.imported.operands import array_of, is_known, number, numbers, require
from qpipe.worker.frontend.onnx.table import OPERATORS, operator

OPERATORS |= {
    "Concat": lambda *xs, axis: torch.cat(xs, axis) if len(xs) > 1 else xs[0],
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, numbers(shape, "shape"))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": lambda x, indices, axis=0: indexing.gathered(x, indices, axis),
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "Identity": lambda x: x,
    "Shape": lambda x, start=0, end=None: torch.tensor(list(x.shape[start:end]), dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Squeeze": lambda x, axes=None: indexing.squeezed(x, [] if axes is None else numbers(axes, "axes")),
    "Tile": lambda x, repeats: x.repeat(numbers(repeats, "repeats")),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
}


@operator("ConstantOfShape")
def _filled(shape: Tensor, *, value: Any = None) -> Tensor:
    one = torch.tensor(np.zeros((), np.float32) if value is None else value.reshape(()))
    return one.expand(numbers(shape, "input")).clone()


@operator("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return torch.arange(number(start, "start"), number(limit, "limit"), number(delta, "delta"), dtype=start.dtype)


@operator("Dropout")
def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    require(training_mode=training_mode is None or not number(training_mode, "training_mode"))
    return x, torch.ones(x.shape, dtype=torch.bool)


@operator("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[at] for at, size in enumerate(numbers(shape, "shape"))])


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), numbers(axes, "axes")).shape)


@operator("Slice")
def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Tensor | None = None) -> Tensor:
    firsts = numbers(starts, "starts")
    along = range(len(firsts)) if axes is None else numbers(axes, "axes")
    strides = [1] * len(firsts) if steps is None else numbers(steps, "steps")
    for axis, start, end, step in zip(along, firsts, numbers(ends, "ends"), strides, strict=True):
        x = indexing.sliced(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


@operator("Split")
def _split(
    x: Tensor, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    even = math.ceil(x.shape[axis] / outputs)
    sizes = (
        [even] * (outputs - 1) + [x.shape[axis] - even * (outputs - 1)] if split is None else numbers(split, "split")
    )
    return indexing.split(x, axis, sizes)


@operator("Pad")
def _pad(x: Tensor, pads: Any, value: Any = None, axes: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    amounts, along = numbers(pads, "pads"), range(x.dim()) if axes is None else numbers(axes, "axes")
    by_axis = {axis % x.dim(): (amounts[at], amounts[at + len(along)]) for at, axis in enumerate(along)}
    filling = number(value, "constant_value") if value is not None else 0
    return indexing.padded(x, [by_axis.get(axis, (0, 0)) for axis in range(x.dim())], mode, filling)


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(batch_dims=not batch_dims)
    return x[indices.unbind(-1)]


@operator("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(reduction=reduction in ("none", "add"))
    if is_known(indices) and reduction == "none":  # exporters write an assignment to a slice so
        return indexing.assigned(x, array_of(indices), updates)
    return x.index_put(indices.unbind(-1), updates, reduction == "add")


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return indexing.depth_to_space(x, blocksize) if mode == "DCR" else torch.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return indexing.space_to_depth(x, blocksize) if mode == "DCR" else torch.pixel_unshuffle(x, blocksize)
