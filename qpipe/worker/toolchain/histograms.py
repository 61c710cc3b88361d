"""A speed-up: the histogram observer's own results, with less work on single numbers."""

import bisect
import functools
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchao.quantization.pt2e import HistogramObserver

_observe, _widened = HistogramObserver.forward, HistogramObserver._upscale_histogram


def observe_quickly() -> None:
    HistogramObserver.forward, HistogramObserver._non_linear_param_search = observe, histogram_range
    HistogramObserver._upscale_histogram = widened


def observe(observer: Any, x: Tensor) -> Tensor:
    """Most samples lie within the range so far, and then only add to the counts."""
    state = observer._buffers
    low, high = float(state["min_val"]), float(state["max_val"])
    if x.numel() and x.dtype == torch.float32 and not x.requires_grad:
        least, most = x.aminmax()
        if low <= float(least) and float(most) <= high:
            state["histogram"] += x.histc(observer.bins, low, high)
            return x
    observed: Tensor = _observe(observer, x)
    return observed


def widened(observer: Any, counts: Tensor, low: Tensor, high: Tensor, new_low: Tensor, new_high: Tensor) -> Tensor:
    """Each bin is cut into parts, which go to the new bins. Looking up the few edges among them is quicker."""
    parts = observer.bins * observer.upsample_rate
    middles = (torch.linspace(low, high, parts + 1)[:-1] + 0.5 * ((high - low) / parts)).numpy()
    edges = torch.linspace(new_low, new_high, observer.bins + 1).numpy()
    if not all((x[1:] >= x[:-1]).all() for x in (middles, edges)):
        return _widened(observer, counts, low, high, new_low, new_high)  # type: ignore[no-any-return]
    bins = np.arange(observer.bins).repeat(np.diff(middles.searchsorted(edges[1:-1]), prepend=0, append=parts))
    shares = (counts / observer.upsample_rate).numpy().repeat(observer.upsample_rate)
    return torch.bincount(torch.from_numpy(bins), torch.from_numpy(shares), observer.bins)


def histogram_range(observer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The range that HistogramObserver chooses, with bisection where it walks a tensor one bin at a time.

    It trims 1e-5 of the values at a time, from the end where that frees more bins, until the error starts to grow.
    """
    total, counts = float(observer.histogram.sum()), observer.histogram.cumsum(0).numpy()
    belows, aboves = _trimmed_shares()

    def bin_at(share: float, side: Literal["left", "right"]) -> int:
        return int(counts.searchsorted(np.float32(share * total), side))

    first, last, least_error = 0, observer.bins - 1, float("inf")
    low = high = 0
    while first < last and belows[low] < aboves[high]:
        left = min(last, max(first, bin_at(belows[low + 1], "left")))
        right = max(first, min(last, bin_at(aboves[high + 1], "right") - 1))
        if (left, right) == (first, last):  # nothing happens until trimming from the top frees a bin
            high = bisect.bisect_left(aboves, -last, key=lambda share: -bin_at(share, "right")) - 1
            continue
        if left - first > last - right:
            candidate, low = (left, last), low + 1
        else:
            candidate, high = (first, right), high + 1
        if (error := observer._compute_quantization_error(*candidate)) > least_error:
            break
        (first, last), least_error = candidate, error
    width = (observer.max_val - observer.min_val) / observer.bins
    return observer.min_val + width * first, observer.min_val + width * (last + 1)


@functools.cache
def _trimmed_shares() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """From 0 up and from 1 down, summed step by step so that they round as the observer's do."""
    steps = np.full(100_002, 1e-5)
    return np.cumsum(np.r_[0, steps]), np.cumsum(np.r_[1, -steps])
