import functools
import itertools
import math
import operator

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions, graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

aten = torch.ops.aten
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_TAPS = {_BILINEAR: 2, _NEAREST: 1, _BICUBIC: 4}
"""A result depends on so many neighbouring pixels along each axis."""
_LARGEST_MATRIX = 1 << 16


class GridSample(Lowering):
    """Rewrites `grid_sample` on a constant grid as a linear layer, or for a large picture as weighted lookups.

    Arm's quantizer gives the picture the grid's range, which clips it at 1. With a grid that is computed at run time,
    the operator stays in float, since 8 bits are too few for a coordinate.
    """

    name = "grid-sample"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        return _sampled if graphs.is_call(node, "grid_sampler") else None


def _sampled(x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    kernel = aten.grid_sampler_2d if x.dim() == 4 else aten.grid_sampler_3d  # which no quantizer knows

    def sample(picture: Tensor, at: Tensor) -> Tensor:
        result: Tensor = kernel(picture, at, interpolation_mode, padding_mode, align_corners)
        return result

    if not decompositions.is_constant(grid):
        return sample(x, grid)
    is_shared = torch.equal(grid, grid[:1].expand_as(grid))
    pixels, parts = x.reshape(len(x), x.shape[1], -1), []
    for at in range(1 if is_shared else len(x)):
        taps = _taps(functools.partial(sample, at=grid[at : at + 1].double()), x.shape[2:], _TAPS[interpolation_mode])
        parts.append(_weighted(pixels if is_shared else _axes.sliced(pixels, 0, at, at + 1), taps))
    return (parts[0] if is_shared else torch.cat(parts)).reshape(*x.shape[:2], *grid.shape[1:-1])


def _taps(sample: Decomposition, sizes: torch.Size, period: int) -> list[tuple[Tensor, Tensor]]:
    """Gives each tap's pixels and weights. A result has one tap at most on a lattice, so sampling that shows it."""
    numbers, taps = torch.arange(math.prod(sizes)).double().view(1, 1, *sizes), []
    for phases in itertools.product(*(range(min(period, size)) for size in sizes)):
        lattice = torch.zeros_like(numbers)
        lattice[0, 0][tuple(slice(phase, None, period) for phase in phases)] = 1
        weights = sample(lattice).flatten()
        sources = (sample(lattice * numbers).flatten() / weights).nan_to_num(0, 0, 0).round().long()
        taps.append((sources.clamp(0, numbers.numel() - 1), weights.float()))
    return taps


def _weighted(pixels: Tensor, taps: list[tuple[Tensor, Tensor]]) -> Tensor:
    count, size = len(taps[0][0]), pixels.shape[-1]
    if count * size > _LARGEST_MATRIX:
        terms = (pixels.index_select(2, sources) * weights.view(1, 1, -1) for sources, weights in taps)
        return functools.reduce(operator.add, terms)
    matrix = sum(torch.zeros(count, size).scatter(1, sources[:, None], weights[:, None]) for sources, weights in taps)
    return _axes.multiplied(pixels, -1, torch.as_tensor(matrix))
