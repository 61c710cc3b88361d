"""Holds ONNX's convolutions, pools, norms and resizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from qpipe import limits
from qpipe.worker.frontend.imported import windows
from qpipe.worker.frontend.imported.operands import Function, numbers, require
from qpipe.worker.frontend.onnx.table import OPERATORS, operator

Sizes = list[int] | None
_ROUNDINGS: dict[str, Function] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _pads(
    x: Tensor, reaches: Sequence[int], strides: Sequence[int], pads: Sizes, auto_pad: str
) -> list[tuple[int, int]]:
    require(auto_pad=auto_pad in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if auto_pad.startswith("SAME"):
        same = windows.same_pads(x.shape[2:], reaches, strides)
        return same if auto_pad == "SAME_UPPER" else [(after, before) for before, after in same]
    amounts = pads if pads and auto_pad != "VALID" else [0, 0] * len(reaches)
    return list(zip(amounts[: len(reaches)], amounts[len(reaches) :], strict=True))


def _rounded_up(x: Tensor, reaches: Sequence[int], strides: Sequence[int], pads: windows.Pads) -> list[tuple[int, int]]:
    """Adds the padding for a last, partial window, unless that would begin in the padding."""
    found = []
    for size, reach, stride, (before, after) in zip(x.shape[2:], reaches, strides, pads, strict=True):
        last = math.ceil((size + before + after - reach) / stride) * stride
        found.append((before, last + reach - size - before if last < size + before else after))
    return found


@operator("Conv")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    strides, dilations = (given or [1] * (x.dim() - 2) for given in (strides, dilations))
    if x.shape[1] != group * weight.shape[1]:
        raise ValueError(f"it has {x.shape[1]} channels, and weights for {group * weight.shape[1]}")
    amounts = _pads(x, windows.reaches(weight.shape[2:], dilations), strides, pads, auto_pad)
    return windows.convolution(x, weight, bias, strides, amounts, dilations)


@operator("ConvTranspose")
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    strides, dilations = (given or [1] * (x.dim() - 2) for given in (strides, dilations))
    reaches, added = windows.reaches(weight.shape[2:], dilations), np.array(output_padding or [0] * len(strides))
    amounts = np.array(_pads(x, reaches, strides, pads, ""))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(strides) :] if output_shape else np.multiply(x.shape[2:], strides)
        totals = (np.array(x.shape[2:]) - 1) * strides + reaches + added - wanted
        before = (totals // 2 if auto_pad == "SAME_UPPER" else totals - totals // 2).clip(0)
        amounts = np.stack([before, totals - before], 1)
    amounts[:, 1] -= added
    return windows.transposed_convolution(
        x, weight, bias, strides, list(map(tuple, amounts.tolist())), dilations, group
    )


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    require(**{"input of integers": x.is_floating_point()})
    strides, dilations = (given or [1] * len(kernel_shape) for given in (strides, dilations))
    amounts = _pads(x, reaches := windows.reaches(kernel_shape, dilations), strides, pads, auto_pad)
    amounts = _rounded_up(x, reaches, strides, amounts) if ceil_mode else amounts
    return windows.max_pool(x, kernel_shape, strides, amounts, dilations)


@operator("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    require(dilations=max(dilations or [1]) == 1)
    amounts = _pads(x, kernel_shape, strides := strides or [1] * len(kernel_shape), pads, auto_pad)
    whole = _rounded_up(x, kernel_shape, strides, amounts) if ceil_mode else amounts
    return windows.average_pool(
        x, kernel_shape, strides, whole, amounts if count_include_pad else [(0, 0)] * len(amounts)
    )


@operator("GlobalAveragePool")
def _global_average(x: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(x, 1) if x.dim() == 4 else x.mean(list(range(2, x.dim())), True)


OPERATORS |= {
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.dim())), True),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
}


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    require(spatial=spatial, training_mode=not training_mode)
    scale, bias, mean, variance = statistics
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    shape, axes = list(x.shape[axis:]), list(range(axis % x.dim(), x.dim()))
    result = functional.layer_norm(x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), epsilon)
    return result, x.mean(axes, True), (x.var(axes, False, True) + epsilon).rsqrt()


@operator("Upsample")
def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    return _resize(x, scales, opset=10, mode=mode)  # type: ignore[no-any-return]


@operator("Resize")
def _resize(
    x: Tensor,
    *inputs: Any,
    opset: int,
    axes: Sizes = None,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    require(mode=mode in ("nearest", "linear"), antialias=not antialias, nearest_mode=nearest_mode in _ROUNDINGS)
    require(keep_aspect_ratio_policy=keep_aspect_ratio_policy == "stretch")
    if opset < 11:
        inputs, coordinate_transformation_mode, nearest_mode = (None, *inputs), "asymmetric", "floor"
    scales, sizes = (
        [] if given is None else numbers(given, name)
        for given, name in zip((*inputs, None, None)[1:3], ("scales", "sizes"), strict=True)
    )
    places = [np.arange(size, dtype=np.float64) for size in x.shape]
    for at, axis in enumerate(axes or range(x.dim())):
        size = x.shape[axis]
        count, scale = (sizes[at], sizes[at] / size) if sizes else (int(size * scales[at]), scales[at])
        limits.ELEMENTS.require(count, "an axis of a resized tensor has")
        own = _coordinates(coordinate_transformation_mode, np.arange(count, dtype=np.float64), size, scale)
        places[axis] = _ROUNDINGS[nearest_mode](own.round(9)) if mode == "nearest" else own
    return windows.resized(x, places)


def _coordinates(mode: str, at: Any, size: int, scale: float) -> Any:
    require(coordinate_transformation_mode=mode in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"))
    if len(at) == 1 and mode in ("pytorch_half_pixel", "align_corners"):
        return 0 * at
    if mode == "align_corners":
        return at * (size - 1) / (size * scale - 1)
    return at / scale if mode == "asymmetric" else (at + 0.5) / scale - 0.5
