"""Signal-to-noise ratios and accuracy, accumulated one sample at a time."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qpipe.errors import UsageError
from qpipe.spec.fields import Reference
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.process import usercode

EXACT_DB = 200.0
"""Stands for no error at all, and its negative for no signal, since JSON has no infinity."""


def difference(expected: Tensor, actual: Tensor) -> Tensor:
    """Zero where both have the same NaN or infinity, and infinite where only one has."""
    expected, actual = expected.double(), actual.double().reshape(expected.shape)
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    return torch.where(same, 0, (actual - expected).nan_to_num(math.inf, math.inf, -math.inf))


class Sqnr:
    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        self.signal += float(expected.double().nan_to_num(0, 0, 0).square().sum())
        self.noise += (
            float(difference(expected, actual).square().sum()) if expected.numel() == actual.numel() else math.inf
        )

    @property
    def db(self) -> float:
        if self.noise == 0:
            return EXACT_DB
        if self.signal == 0 or math.isinf(self.noise):
            return -EXACT_DB
        return round(max(-EXACT_DB, min(EXACT_DB, 10 * math.log10(self.signal / self.noise))), 2)


def sqnr_per_output(expected: Iterable[Sequence[Tensor]], actual: Iterable[Sequence[Tensor]]) -> list[float]:
    meters: list[Sqnr] = []
    for wanted, got in zip(expected, actual, strict=True):
        if len(wanted) != len(got):
            return [-EXACT_DB] * len(wanted)
        meters = meters or [Sqnr() for _ in wanted]
        for meter, *pair in zip(meters, wanted, got, strict=True):
            meter.add(*pair)
    return [meter.db for meter in meters]


def score(outputs: Series, labels: Series, metric: Reference | None, count: int | None = None) -> float | None:
    """Top-1 of the first output, or the user's metric of all of them."""
    count = min(count or len(outputs), len(outputs))
    if metric:
        function = usercode.traced(metric, usercode.load(metric, ("verify", "metric")))
        stacked = outputs.stacked(count)
        result = function(stacked[0] if len(stacked) == 1 else stacked, labels.stacked(count)[0] if labels else None)
        if not (hasattr(result, "__float__") and math.isfinite(result)):
            raise UsageError(f"{metric} returned {result!r}, not a finite number", key=("verify", "metric"))
        return float(result)
    if not labels:
        return None
    hits = [_hits(outputs[index][0], labels[index][0]) for index in range(count)]
    return sum(int(hit.sum()) for hit in hits) / sum(hit.numel() for hit in hits)


def _hits(scores: Tensor, labels: Tensor) -> Tensor:
    key = ("data", "evaluation", "labels")
    hint = "for anything but classification, name a function under verify.metric"
    if labels.is_floating_point() and not labels.eq(labels.round()).all():
        raise UsageError("the labels are not class numbers", hint=hint, key=key)
    if not scores.is_floating_point() and scores.numel() == labels.numel():
        return scores.flatten() == labels.flatten()
    if labels.numel() == scores.numel() > 1 and labels.sum(-1).eq(1).all():
        labels = labels.argmax(-1)  # one-hot
    # Classes are on the last axis, or on the second as in segmentation.
    axes = [axis for axis in (scores.dim() - 1, 1) if 0 <= axis < scores.dim() and scores.shape[axis] > 1]
    axes = [axis for axis in axes if scores.numel() == labels.numel() * scores.shape[axis]]
    if not axes:
        raise UsageError(
            f"labels of shape {list(labels.shape)} do not fit scores {list(scores.shape)}", hint=hint, key=key
        )
    axis = 1 if 1 in axes and scores.dim() == 4 else axes[0]
    if labels.min() < 0 or labels.max() >= scores.shape[axis]:
        wrong = int(labels.min() if labels.min() < 0 else labels.max())
        message = f"the label {wrong} is not one of the model's {scores.shape[axis]} classes"
        raise UsageError(message, hint="classes count from 0", key=key)
    return scores.argmax(axis).flatten() == labels.flatten()
