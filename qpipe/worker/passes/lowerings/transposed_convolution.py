import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import ConvolutionLowering, lacks
from qpipe.worker.passes.lowerings import _axes

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


class TransposedConvolution(ConvolutionLowering):
    """Rewrites a transposed convolution as an ordinary one, followed by a shuffle.

    With a stride of 3, every third result depends on every third tap of the kernel. So each of those phases is a
    convolution of the input itself, and no zeros are inserted. That holds for any stride, groups, dilation and output
    padding, in one to three dimensions. It is used where the target's own kernel lacks one of those.
    """

    name = "transposed-convolution"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not op_name(node).startswith("conv_transpose"):
            return None
        given, target = graphs.arguments(node), context.target
        strides, extra, dilation = (set(graphs.per_axis(given[key], 2)) for key in _GEOMETRY)
        kernel, padding = graphs.shape(given["weight"])[2:], graphs.per_axis(given["padding"], 2)
        is_taken = (
            not lacks(node, context)
            and (given["groups"], dilation, len(graphs.shape(node))) == (1, {1}, 4)
            and (target.transposed_strides is None or any(strides == {x} for x in target.transposed_strides))
            and (target.pads_transposed_outputs or extra == {0})
            and all(map(int.__lt__, padding, kernel))
        )
        # An NPU may take a command for each row of a transpose, and a volume has tens of thousands of rows.
        by_slices = len(kernel) == 3 and not target.transposes_cheaply
        return None if is_taken else functools.partial(_by_phase, shape=graphs.shape(node), by_slices=by_slices)


_GEOMETRY = ("stride", "output_padding", "dilation")


def _by_phase(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    shape: list[int],
    by_slices: bool,
) -> Tensor:
    axes = weight.dim() - 2
    x = x if x.dim() == weight.dim() else x.reshape(1, *x.shape)
    strides, sizes = graphs.per_axis(stride, axes), shape[-axes:]
    # By output channel, and then by input channel within the group.
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    margins: list[tuple[int, int]] = []
    for axis, factor, crop, spacing in zip(
        range(2, 2 + axes), strides, graphs.per_axis(padding, axes), graphs.per_axis(dilation, axes), strict=True
    ):
        kernel, first = _phases(kernel, axis, factor, crop, spacing)
        reach = math.ceil(sizes[axis - 2] / factor) + first + kernel.shape[axis] - 1
        margins.append((-first, reach - x.shape[axis]))
    phases = math.prod(strides)
    biases = None if bias is None else bias.repeat_interleave(phases)
    results = _convolved(x, kernel, biases, margins, groups)
    return _axes.reshaped(_interleaved(results, strides, sizes, by_slices), shape)


def _phases(kernel: Tensor, axis: int, stride: int, padding: int, dilation: int) -> tuple[Tensor, int]:
    """Gives a kernel with an output channel for each channel and phase, and its first tap's offset in the input."""
    # Tap k takes input i to output i * stride - padding + k * dilation.
    places = [divmod(tap * dilation - padding, stride) for tap in range(kernel.shape[axis])]
    first, last = -places[-1][0], -places[0][0]
    choice = torch.zeros(stride, last - first + 1, len(places))
    for tap, (shift, phase) in enumerate(places):
        choice[phase, -shift - first, tap] = 1
    spread = torch.tensordot(kernel, choice, ([axis], [2]))
    return spread.movedim((-2, -1), (1, axis + 1)).flatten(0, 1), first


def _convolved(x: Tensor, kernel: Tensor, bias: Tensor | None, margins: list[tuple[int, int]], groups: int) -> Tensor:
    """A negative margin crops. Those that are even and within the kernel are the convolution's own padding."""
    own = [
        before if before == after and 0 <= before < size else 0
        for (before, after), size in zip(margins, kernel.shape[2:], strict=True)
    ]
    rest = [margin - taken for pair, taken in zip(margins[::-1], own[::-1], strict=True) for margin in pair]
    convolve: Any = _CONVOLUTIONS[len(margins)]
    result: Tensor = convolve(functional.pad(x, rest) if any(rest) else x, kernel, bias, padding=own, groups=groups)
    return result


def _side_by_side(x: Tensor) -> Tensor:
    """Exchanges the two middle axes of four, with a slice for each phase."""
    phases = [_axes.sliced(x, 1, at, at + 1).reshape(len(x), *x.shape[2:]) for at in range(x.shape[1])]
    return torch.cat(phases, 2)


def _interleaved(x: Tensor, strides: list[int], sizes: list[int], by_slices: bool) -> Tensor:
    """Moves the phases from channels to positions side by side, an axis at a time so that four axes will do."""
    batch, _, *lengths = x.shape
    for axis in reversed(range(len(strides))):
        if strides[axis] > 1:
            split = [-1, strides[axis], math.prod(lengths[: axis + 1]), math.prod(lengths[axis + 1 :])]
            x = _side_by_side(x.reshape(split)) if by_slices else _axes.permuted(x.reshape(split), [0, 2, 1, 3])
            lengths[axis] *= strides[axis]
    x = x.reshape(batch, -1, *lengths)
    for axis, size in enumerate(sizes, 2):
        if x.shape[axis] != size:
            x = _axes.sliced(x, axis, 0, size)
    return x
