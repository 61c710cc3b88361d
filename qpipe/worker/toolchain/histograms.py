"""Speeds up the histogram observer's search for a range, which indexes a tensor one bin at a time."""

import bisect
import functools
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from qpipe.worker.toolchain import patching


@patching.replaces("torchao/quantization/pt2e/observer.py", digest="c021726e2de3")
def bisect_histograms() -> None:
    patching.after_import(
        "torchao.quantization.pt2e.observer",
        lambda module: setattr(module.HistogramObserver, "_non_linear_param_search", histogram_range),
    )


def histogram_range(observer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Finds by bisection the range that HistogramObserver chooses.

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
    """Counts from 0 up and from 1 down, by repeated addition, so that the shares round as the observer's do."""
    steps = np.full(100_002, 1e-5)
    return np.cumsum(np.r_[0, steps]), np.cumsum(np.r_[1, -steps])
