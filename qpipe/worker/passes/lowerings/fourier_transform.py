import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import floats, graphs, spectra
from qpipe.worker.ir.rewrite import Builder

_LARGEST_MATRIX = 32
"""Up to this size, one matrix takes less than two."""


class FourierTransform(Fix):
    """Computes an FFT with two small matrix products in float, which every release of ExecuTorch has kernels for.

    This is Cooley and Tukey's method with two factors. For 512 points it takes 14 KB of constants and a ninth of the
    multiplications of a DFT matrix, which would take 1 MB.
    """

    name = "fourier-transform"
    kind = "lowering"
    satisfies = "missing-kernels"
    essential = True
    float_builds = True
    after = ("dft-layer", "dynamic-range")

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in module.graph.find_nodes(op="call_function", target=spectra.rfft):
            yield node
            source, build = graphs.source(node), Builder(node)
            size = int(graphs.shape(source)[-1])
            divisors = [x for x in range(2, math.isqrt(size) + 1) if size % x == 0 and size > _LARGEST_MATRIX]
            function, tables = (_in_two_steps, _tables(size, divisors[-1])) if divisors else (_at_once, [_matrix(size)])
            build.replace(build.traced(function, source, *map(build.constant, tables)))
            floats.keep(build.made)


def _roots(rows: int, columns: int, size: int) -> Tensor:
    """Gives the DFT's factor for each row and column."""
    turns = torch.outer(torch.arange(rows), torch.arange(columns)).remainder(size).double() / size
    return torch.exp(-2j * math.pi * turns)


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], -1).float()


def _matrix(size: int) -> Tensor:
    roots = _roots(size, size // 2 + 1, size)
    return _side_by_side(roots.real, roots.imag)


def _at_once(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.unflatten(x @ matrix, -1, (2, -1))


def _tables(size: int, columns: int) -> list[Tensor]:
    """The signal lies in rows of `columns`. The first step transforms down those, and needs only half of the bins."""
    rows = size // columns
    half = rows // 2 + 1
    first, twiddles, second = _roots(rows, half, rows), _roots(columns, half, size), _roots(columns, columns, columns)
    bins = torch.arange(size // 2 + 1)
    is_mirrored = bins % rows >= half
    computed = torch.where(is_mirrored, size - bins, bins)
    places = computed % rows * 2 * columns + computed // rows
    return [
        _side_by_side(first.real, first.imag),
        _side_by_side(first.imag, first.real),
        _side_by_side(twiddles.real, twiddles.real),
        _side_by_side(-twiddles.imag, twiddles.imag),
        torch.stack([_side_by_side(second.real, second.imag), _side_by_side(-second.imag, second.real)], 1).flatten(
            0, 1
        ),
        torch.cat([places, places + columns]),
        torch.cat([torch.ones(len(bins)), 1.0 - 2 * is_mirrored]),
    ]


def _in_two_steps(
    x: Tensor,
    first: Tensor,
    swapped: Tensor,
    cosines: Tensor,
    sines: Tensor,
    second: Tensor,
    places: Tensor,
    signs: Tensor,
) -> Tensor:
    columns = x.unflatten(-1, (len(first), -1)).transpose(-1, -2).contiguous()
    turned = (columns @ first) * cosines + (columns @ swapped) * sines
    rows = turned.flatten(-2).unflatten(-1, (len(second), -1)).transpose(-1, -2)
    return torch.unflatten((rows @ second).flatten(-2).index_select(-1, places) * signs, -1, (2, -1))
