"""Writes convolutions, pools and resizes with the padding and the coordinates that files have. Channels are first."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Pads = Sequence[tuple[int, int]]
"""Each axis has its padding before and after."""


def reaches(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def same_pads(sizes: Sequence[int], kernel: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Gives a window for each stride that begins within the input. An odd amount has its larger part after."""
    axes = zip(sizes, kernel, strides, strict=True)
    totals = (max((math.ceil(size / stride) - 1) * stride + reach - size, 0) for size, reach, stride in axes)
    return [(total // 2, total - total // 2) for total in totals]


def padded(x: Tensor, pads: Pads, value: float = 0, mode: str = "constant") -> Tensor:
    """Pads the last axes."""
    amounts = [amount for pair in reversed(pads) for amount in pair]
    while amounts[-2:] == [0, 0] and mode == "constant":
        amounts = amounts[:-2]
    return functional.pad(x, amounts, mode, value or None) if any(amounts) else x


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Sequence[int], pads: Pads, dilations: Sequence[int]
) -> Tensor:
    is_even = all(before == after >= 0 for before, after in pads)
    x, padding = (x, [before for before, _ in pads]) if is_even else (padded(x, pads), [0] * len(pads))
    layer = getattr(functional, f"conv{len(strides)}d")
    result: Tensor = layer(x, weight, bias, list(strides), padding, list(dilations), x.shape[1] // weight.shape[1])
    return result


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """`pads` are cut off the full result. A negative amount adds elements that only the bias reaches."""
    layer = getattr(functional, f"conv_transpose{len(strides)}d")
    if all(0 <= before - after < stride and before >= 0 for (before, after), stride in zip(pads, strides, strict=True)):
        sides = [before for before, _ in pads], [before - after for before, after in pads]
        result: Tensor = layer(x, weight, bias, list(strides), *sides, groups, list(dilations))
        return result
    only_cuts = min(map(min, pads)) >= 0
    result = layer(x, weight, bias if only_cuts else None, list(strides), 0, 0, groups, list(dilations))
    result = padded(result, [(-before, -after) for before, after in pads])
    return result if only_cuts or bias is None else result + bias.reshape(-1, *[1] * len(pads))


def max_pool(x: Tensor, kernel: Sequence[int], strides: Sequence[int], pads: Pads, dilations: Sequence[int]) -> Tensor:
    layer, before = getattr(functional, f"max_pool{len(kernel)}d"), [amount for amount, _ in pads]
    wanted = layer(padded(x, pads, -math.inf), list(kernel), list(strides), 0, list(dilations))
    axes = zip(x.shape[2:], before, kernel, reaches(kernel, dilations), strict=True)
    can_pad = all(2 * pad <= taps and size + 2 * pad >= reach for size, pad, taps, reach in axes)
    for rounds_up in (False, True) if can_pad else ():
        if (own := layer(x, list(kernel), list(strides), before, list(dilations), rounds_up)).shape == wanted.shape:
            return own  # type: ignore[no-any-return]
    return wanted  # type: ignore[no-any-return]


def average_pool(x: Tensor, kernel: Sequence[int], strides: Sequence[int], pads: Pads, counted: Pads) -> Tensor:
    """`counted` is the part of the padding that counts towards each window's size."""
    layer = getattr(functional, f"avg_pool{len(kernel)}d")
    before, is_counted = [amount for amount, _ in pads], any(map(any, counted))
    sums = layer(padded(x, pads), list(kernel), list(strides))
    is_plain = not is_counted or (list(counted) == list(pads) and all(first == last for first, last in pads))
    axes = zip(x.shape[2:], before, kernel, strict=True)
    can_pad = is_plain and len(kernel) < 3 and all(2 * pad <= taps <= size + 2 * pad for size, pad, taps in axes)
    for rounds_up in (False, True) if can_pad else ():
        own = layer(x, list(kernel), list(strides), before, rounds_up, is_counted or not any(map(any, pads)))
        if own.shape == sums.shape:
            return own  # type: ignore[no-any-return]
    rest = [(whole[0] - part[0], whole[1] - part[1]) for whole, part in zip(pads, counted, strict=True)]
    shares = layer(padded(padded(torch.ones(1, 1, *x.shape[2:]), counted, 1), rest), list(kernel), list(strides))
    return sums * (1 / shares)  # type: ignore[no-any-return]


def resized(x: Tensor, places: Sequence[NDArray[np.float64]]) -> Tensor:
    """Interpolates linearly between neighbours. `places` has for each axis where in the input each result lies."""
    places = [own.clip(0, size - 1) for own, size in zip(places, x.shape, strict=True)]
    moved = [axis for axis, own in enumerate(places) if not np.array_equal(own, np.arange(x.shape[axis]))]
    sizes = list(map(len, places))
    for mode, corners in (("nearest", None), ("bilinear", False), ("bilinear", True)) if x.dim() == 4 and moved else ():
        if all(axis > 1 and _are_pytorchs(places[axis], x.shape[axis], mode, corners) for axis in {*moved, 2, 3}):
            return functional.interpolate(x, sizes[2:], mode=mode, align_corners=corners)
    for axis in moved:
        if np.array_equal(places[axis], places[axis].round()):
            x = x.index_select(axis, torch.tensor(places[axis].astype(np.int64)))
        else:
            weights = (1 - np.abs(places[axis][:, None] - np.arange(x.shape[axis]))).clip(0)
            x = functional.linear(x.transpose(axis, -1), torch.tensor(weights.astype(np.float32))).transpose(axis, -1)
    return x


def _are_pytorchs(places: NDArray[np.float64], size: int, mode: str, corners: bool | None) -> bool:
    at, count = np.arange(len(places)), len(places)
    if mode == "nearest":
        return np.array_equal(places, np.floor(at.astype(np.float32) * np.float32(size / count)))
    own = at * (size - 1) / max(count - 1, 1) if corners else (at + 0.5) * size / count - 0.5
    return np.allclose(places, own.clip(0, size - 1), 0, 1e-6)
