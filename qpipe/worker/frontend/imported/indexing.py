"""Moves data as both formats do, with the operators that targets have."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from qpipe.worker.frontend.imported import windows
from qpipe.worker.frontend.imported.operands import array_of, is_known
from qpipe.worker.ir import moves

_MOST_RUNS = 4


def sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    """Slices as Python does, also backwards."""
    taken = range(x.shape[axis])[part]
    if taken.step < 0 and len(taken) > 1:
        return sliced(x, axis, slice(taken[-1], taken[0] + 1, -taken.step)).flip(axis)
    if taken == range(x.shape[axis]):
        return x
    ends = (taken[0], taken[-1] + 1, taken.step if len(taken) > 1 else 1) if taken else (0, 0)
    result: Tensor = torch.ops.aten.slice(x, axis, *ends)
    return result


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    bounds = list(itertools.accumulate(sizes, initial=0))
    if bounds[-1] != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"{list(sizes)} do not add up to {x.shape[axis]}")
    return [sliced(x, axis, slice(*pair)) for pair in itertools.pairwise(bounds)]


def gathered(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis %= x.dim()
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    if is_known(indices):
        return _picked(x, axis, np.arange(x.shape[axis])[array_of(indices)].ravel()).reshape(shape)
    places = indices.long() % x.shape[axis]
    if is_known(x) and (x.dim(), axis) == (2, 0) and x.is_floating_point():
        return functional.embedding(places, x)
    return x.index_select(axis, places.flatten()).reshape(shape)


def _picked(x: Tensor, axis: int, places: NDArray[Any]) -> Tensor:
    runs = moves.runs(places.tolist())
    if not 0 < len(runs) <= _MOST_RUNS or not all(stride for _, _, stride in runs):
        return x.index_select(axis, torch.tensor(places))
    pieces = [sliced(x, axis, slice(start, start + (count - 1) * stride + 1, stride)) for start, count, stride in runs]
    return torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]


def assigned(x: Tensor, indices: NDArray[Any], updates: Tensor) -> Tensor:
    """Writes at constant indices, whose last axis runs over the first axes of `x`."""
    numbers = np.arange(x.numel()).reshape(x.shape)
    places = numbers[tuple(np.moveaxis(indices, -1, 0))].ravel()
    numbers.ravel()[places] = x.numel() + np.arange(len(places))
    return _picked(torch.cat([x.flatten(), updates.flatten()]), 0, numbers.ravel()).reshape(x.shape)


def padded(x: Tensor, pads: windows.Pads, mode: str, value: float = 0) -> Tensor:
    """The modes are NumPy's."""
    if mode == "constant":
        return windows.padded(x, pads, value)
    for axis, (before, after) in enumerate(pads):
        if (
            mode == "reflect"
            and axis == x.dim() - 1
            and x.dim() in (2, 3)
            and 0 < max(before, after) < x.shape[axis]
            and x.is_floating_point()
        ):
            x = functional.pad(x, (before, after), mode)  # as a front end for sound has it
        elif before or after:
            x = _picked(x, axis, np.pad(np.arange(x.shape[axis]), (before, after), mode))  # type: ignore[call-overload]
    return x


def depth_to_space(x: Tensor, block: int) -> Tensor:
    batch, _, height, width = x.shape
    blocks = x.reshape(batch, block, block, -1, height, width)
    return blocks.permute(0, 3, 4, 1, 5, 2).reshape(batch, -1, height * block, width * block)


def space_to_depth(x: Tensor, block: int) -> Tensor:
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // block, block, width // block, block)
    return blocks.permute(0, 3, 5, 1, 2, 4).reshape(batch, -1, height // block, width // block)


def cumulative_sum(x: Tensor, axis: int, is_exclusive: object, is_reversed: object) -> Tensor:
    sums = x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis) if is_reversed else x.cumsum(axis, dtype=x.dtype)
    return sums - x if is_exclusive else sums


def squeezed(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drops some axes, or if none is named, all of size 1."""
    dropped = {axis % x.dim() for axis in axes}
    return x.reshape([size for at, size in enumerate(x.shape) if (at not in dropped if dropped else size != 1)])
