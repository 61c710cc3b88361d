"""Holds TFLite's operators that have weights or windows. Their channels are last, and PyTorch's are first."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qpipe import limits
from qpipe.facts.model import Codes
from qpipe.worker.frontend.imported import indexing, windows
from qpipe.worker.frontend.imported.operands import Function, numbers, require
from qpipe.worker.frontend.tflite import recurrent
from qpipe.worker.frontend.tflite.schema import StoredTensor

_SAME = 0
_ACTIVATIONS: tuple[Function, ...] = (
    lambda x: x,
    torch.relu,
    functional.hardtanh,
    lambda x: functional.hardtanh(x, 0.0, 6.0),
)


def activated(x: Tensor, activation: int) -> Tensor:
    require(fused_activation_function=0 <= activation < len(_ACTIVATIONS))  # TFLite's own kernels ignore the others
    result: Tensor = _ACTIVATIONS[activation](x)
    return result


def _first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _pads(x: Tensor, reaches: list[int], strides: list[int], padding: int) -> list[tuple[int, int]]:
    require(padding=padding in (0, 1))
    return windows.same_pads(x.shape[1:3], reaches, strides) if padding == _SAME else [(0, 0)] * 2


def _convolution(order: tuple[int, ...]) -> Function:
    def call(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        dilation_h_factor: int,
        dilation_w_factor: int,
        fused_activation_function: int,
    ) -> Tensor:
        strides, dilations = [stride_h, stride_w], [dilation_h_factor, dilation_w_factor]
        pads = _pads(x, windows.reaches(weight.shape[1:3], dilations), strides, padding)
        result = windows.convolution(_first(x), weight.permute(order), bias, strides, pads, dilations)
        return _last(activated(result, fused_activation_function))

    return call


def _transposed_convolution(
    shape: Tensor,
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int = 0,
) -> Tensor:
    wanted, kernel, strides = numbers(shape, "output_shape")[1:3], list(weight.shape[1:3]), [stride_h, stride_w]
    before = [pair[0] for pair in windows.same_pads(wanted, kernel, strides)] if padding == _SAME else [0, 0]
    after = (np.array(x.shape[1:3]) - 1) * strides + kernel - wanted - before
    pads = list(zip(before, after.tolist(), strict=True))
    result = windows.transposed_convolution(_first(x), weight.permute(3, 0, 1, 2), bias, strides, pads, [1, 1], 1)
    return _last(activated(result, fused_activation_function))


def _pool(function: Function) -> Function:
    def call(
        x: Tensor,
        padding: int,
        stride_h: int,
        stride_w: int,
        filter_height: int,
        filter_width: int,
        fused_activation_function: int,
    ) -> Tensor:
        kernel, strides = [filter_height, filter_width], [stride_h, stride_w]
        return _last(
            activated(
                function(_first(x), kernel, strides, _pads(x, kernel, strides, padding)), fused_activation_function
            )
        )

    return call


_average = functools.partial(windows.average_pool, counted=[(0, 0)] * 2)


def _fully_connected(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    fused_activation_function: int = 0,
    keep_num_dims: bool = False,
    weights_format: int = 0,
) -> Tensor:
    require(weights_format=not weights_format)
    rows = x if keep_num_dims or x.shape[1:] == weight.shape[1:] else x.reshape(-1, weight.shape[1])
    return activated(functional.linear(rows, weight, bias), fused_activation_function)


def _resize(is_nearest: bool) -> Function:
    def call(x: Tensor, size: Tensor, align_corners: bool = False, half_pixel_centers: bool = False) -> Tensor:
        places: list[Any] = [np.arange(own, dtype=np.float64) for own in (x.shape[0], x.shape[3])]
        for own, count in zip(x.shape[1:3], numbers(size, "size"), strict=True):
            limits.ELEMENTS.require(count, "an axis of a resized tensor has")
            scale = np.float32((own - 1) / (count - 1) if align_corners and count > 1 else own / count)
            at = (np.arange(count, dtype=np.float32) + np.float32(0.5 * half_pixel_centers)) * scale
            places.append(
                np.float64(np.floor(at + 0.5 * align_corners) if is_nearest else at - 0.5 * half_pixel_centers)
            )
        return _last(windows.resized(_first(x), places))

    return call


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    if x.dim() == 4 and slope.numel() in (1, slope.shape[-1]):
        return _last(functional.prelu(_first(x), slope.flatten()))
    return torch.where(x < 0, x * slope, x)


def _svdf(
    *given: Any, rank: int, fused_activation_function: int, encodings: Sequence[Codes | None], result: StoredTensor
) -> Tensor:
    """The integer kernel leaves its activation to the range of its output."""
    sums = recurrent.svdf(*given, rank=rank, encodings=encodings, step=float(result.scales.sum()))
    return sums if encodings[0] else activated(sums, fused_activation_function)


def wide_codes(x: Tensor, *, result: StoredTensor) -> Tensor:
    return (x / float(result.scales.item()) + int(result.zero_points.sum())).round().int()


def unsigned_average_pool(
    x: Tensor,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    fused_activation_function: int,
    step: float,
) -> Tensor:
    """TFLite rounds a tie up in `uint8`, and a target's pool does not. A bias of less than any remainder decides it."""
    channels, size = x.shape[3], filter_height * filter_width
    weight, bias = (
        torch.full((channels, 1, filter_height, filter_width), 1 / size),
        torch.full([channels], step / size / 4),
    )
    result = functional.conv2d(_first(x), weight, bias, [stride_h, stride_w], groups=channels)
    return _last(activated(result, fused_activation_function))


OPERATORS: dict[str, Function] = {
    "AVERAGE_POOL_2D": _pool(_average),
    "CONV_2D": _convolution((0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": _convolution((3, 0, 1, 2)),
    "DEPTH_TO_SPACE": lambda x, block_size: _last(indexing.depth_to_space(_first(x), block_size)),
    "FULLY_CONNECTED": _fully_connected,
    "L2_POOL_2D": _pool(lambda x, *window: _average(x * x, *window).sqrt()),
    "MAX_POOL_2D": _pool(functools.partial(windows.max_pool, dilations=[1, 1])),
    "PRELU": _prelu,
    "RESIZE_BILINEAR": _resize(is_nearest=False),
    "RESIZE_NEAREST_NEIGHBOR": _resize(is_nearest=True),
    "SPACE_TO_DEPTH": lambda x, block_size: _last(indexing.space_to_depth(_first(x), block_size)),
    "SVDF": _svdf,
    "TRANSPOSE_CONV": _transposed_convolution,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
}
