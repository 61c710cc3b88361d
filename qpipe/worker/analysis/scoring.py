"""Accumulates signal-to-noise ratios, one sample at a time."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

EXACT_DB = 200.0
"""This stands for no error at all, and its negative for no signal, since JSON has no infinity."""


def difference(expected: Tensor, actual: Tensor) -> Tensor:
    """Subtracts, giving zero where both have the same infinity, and infinity where only one has or either is NaN."""
    expected, actual = expected.double(), actual.double().reshape(expected.shape)
    return torch.where(expected == actual, 0, (actual - expected).nan_to_num(math.inf, math.inf, -math.inf))


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DB
    if signal == 0 or math.isinf(noise):
        return -EXACT_DB
    return round(max(-EXACT_DB, min(EXACT_DB, 10 * math.log10(signal / noise))), 2)


class Sqnr:
    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        self.signal += float(expected.double().nan_to_num(0, 0, 0).square().sum())
        is_same_size = expected.numel() == actual.numel()
        self.noise += float(difference(expected, actual).square().sum()) if is_same_size else math.inf

    @property
    def db(self) -> float:
        return decibels(self.signal, self.noise)


def sqnr_per_output(
    expected: Iterable[Sequence[Tensor]], actual: Iterable[Sequence[Tensor]], ignore_shared_nan: bool = False
) -> list[float]:
    meters: list[Sqnr] = []
    for wanted, got in zip(expected, actual, strict=True):
        if len(wanted) != len(got):
            return [-EXACT_DB] * len(wanted)
        meters = meters or [Sqnr() for _ in wanted]
        for meter, x, y in zip(meters, wanted, got, strict=True):
            if ignore_shared_nan and x.shape == y.shape:
                shared = x.isnan() & y.isnan()
                x, y = x.masked_fill(shared, 0), y.masked_fill(shared, 0)
            meter.add(x, y)
    return [meter.db for meter in meters]


def rewrite_sqnr(before: Iterable[Sequence[Tensor]], after: Iterable[Sequence[Tensor]]) -> list[float]:
    """Compares a graph's outputs before and after a rewrite. It ignores a NaN in both, which `float-model` reports."""
    return sqnr_per_output(before, after, ignore_shared_nan=True)
