"""Works along some axes of a tensor, with the operators that every integer target has."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.worker.ir.decompositions import Refused

Axes = int | Sequence[int] | None
"""None or no axis stands for all of them."""

_LARGEST_MATRIX = 1 << 20
_BLOCK = 16
_MOST_BLOCKS = 16


def listed(x: Tensor, axes: Axes) -> list[int]:
    given = [axes] if isinstance(axes, int) else axes or range(x.dim())
    return sorted(axis % x.dim() for axis in given) if x.dim() else []


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if list(x.shape) == list(shape) else x.reshape(shape)


def sliced(x: Tensor, axis: int, start: int, end: int) -> Tensor:
    result: Tensor = torch.ops.aten.slice(x, axis, start, end)
    return result


def taps(x: Tensor, axis: int, size: int, stride: int, dilation: int = 1) -> list[Tensor]:
    """Gives the slice that each tap of a sliding window sees."""
    reach = (x.shape[axis] - dilation * (size - 1) - 1) // stride * stride + 1
    return [torch.ops.aten.slice(x, axis, at, at + reach, stride) for at in range(0, size * dilation, dilation)]


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """Permutes with as few axes as will do, since integer kernels transpose at most four."""
    kept = [axis for axis in range(x.dim()) if x.shape[axis] > 1]
    runs: list[list[int]] = []
    for axis in filter(kept.__contains__, order):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    shape = [x.shape[axis] for axis in order]
    if len(runs) < 2:
        return reshaped(x, shape)
    if x.dim() <= 4:
        return x.permute(*order)
    merged = reshaped(x, [math.prod(x.shape[axis] for axis in run) for run in sorted(runs)])
    return reshaped(merged.permute([sorted(runs).index(run) for run in runs]), shape)


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.dim()))
    order.insert(destination % x.dim(), order.pop(source))
    return permuted(x, order)


def around(x: Tensor, axis: int) -> tuple[Tensor, int]:
    """Merges the axes on either side of one, if there are more than integer kernels take, and gives its new place."""
    axis %= x.dim()
    return (x, axis) if x.dim() <= 4 else (x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1), 1)


def as_rows(x: Tensor, axes: Axes) -> Tensor:
    """Makes a matrix whose rows hold the elements along these axes."""
    along = listed(x, axes)
    others = [axis for axis in range(x.dim()) if axis not in along]
    rows = math.prod(x.shape[axis] for axis in others)
    return reshaped(permuted(x, others + along), [rows, x.numel() // rows])


def reduced_shape(x: Tensor, axes: Axes, keep: bool = True) -> list[int]:
    along = listed(x, axes)
    return [1 if axis in along else size for axis, size in enumerate(x.shape) if keep or axis not in along]


def row_sums(rows: Tensor, gain: float = 1) -> Tensor:
    """Sums with a linear layer, whose result has a range of its own. That of a pool would be its argument's."""
    return functional.linear(rows, torch.full((1, rows.shape[-1]), float(gain)))


def centred(rows: Tensor) -> Tensor:
    return rows - row_sums(rows, 1 / rows.shape[-1])


def row_energies(rows: Tensor, by_dot_product: bool) -> Tensor:
    """Sums the squares in each row. A dot product does not round each square to a code."""
    if not by_dot_product:
        return row_sums(rows * rows)
    count, length = rows.shape
    return torch.bmm(rows.reshape(count, 1, length), rows.reshape(count, length, 1)).reshape(count, 1)


def by_channel(x: Tensor, gain: Tensor, offset: Tensor | None = None) -> Tensor:
    """Computes `x * gain + offset` along the second axis, as a depthwise convolution."""
    image = x if x.dim() == 4 else x.reshape(*x.shape[:2], math.prod(x.shape[2:]), 1)
    return reshaped(functional.conv2d(image, gain.reshape(-1, 1, 1, 1), offset, groups=x.shape[1]), x.shape)


def as_numbers(mask: Tensor) -> Tensor:
    """Selects between one and zero, which unlike a cast can be done on codes."""
    return torch.where(mask, torch.ones([1] * mask.dim()), torch.zeros([1] * mask.dim()))


def require_small(rows: int, columns: int) -> None:
    if rows * columns > _LARGEST_MATRIX:
        raise Refused(f"it would take a matrix of {rows:,} by {columns:,}")


def identity(size: int, results: int) -> Tensor:
    """Makes an identity matrix, on which a linear operator gives its own matrix, transposed."""
    require_small(max(size, results), size)
    return torch.eye(size)


def multiplied(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Multiplies each line along an axis by a matrix. A sparse one is cut into blocks that leave out its zeros."""
    if len(matrix) == x.shape[axis] and torch.equal(matrix, torch.eye(len(matrix))):
        return x
    blocks = matrix.chunk(min(_MOST_BLOCKS, math.ceil(matrix.shape[1] / _BLOCK)))
    used = (block.any(0).nonzero() for block in blocks)
    spans = [(int(columns.min()), int(columns.max()) + 1) if len(columns) else (0, 1) for columns in used]
    pairs, lines = list(zip(blocks, spans, strict=True)), moved(x, axis, -1)
    if 2 * sum(len(block) * (end - start) for block, (start, end) in pairs) > matrix.numel():
        return moved(functional.linear(lines, matrix), -1, axis)
    parts = [functional.linear(lines[..., start:end], block[:, start:end]) for block, (start, end) in pairs]
    return moved(torch.cat(parts, -1), -1, axis)
