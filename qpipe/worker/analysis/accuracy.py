"""Computes top-1 or the user's metric, and what either would be by chance."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Container
from pathlib import Path

import torch
from torch import Tensor

from qpipe.errors import UsageError
from qpipe.facts import Port
from qpipe.facts.numerics import Score
from qpipe.spec.fields import Reference
from qpipe.worker.frontend.data.labels import further, scored
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.process import usercode

_SHUFFLES = 8


def score(outputs: Series, labels: Series, metric: Reference | None) -> float | None:
    """Returns top-1 of the first output, or the user's metric of all outputs."""
    if not (count := len(outputs)):
        return None
    if metric:
        return _measure(metric, labels, count)(outputs.stacked(count))
    if not labels:
        return None
    first = outputs.select(places=[0])
    pairs = (classes(first[index][0], labels[index][0]) for index in range(count))
    hits = [(int((predicted == right).sum()), len(right)) for predicted, right in pairs]
    return sum(hit for hit, _ in hits) / sum(total for _, total in hits)


def further_scores(samples: Path, results: Series, outputs: list[Port]) -> dict[str, float]:
    """Returns top-1 of each method besides `forward` that has labels."""
    scores = {name: score(*scored(samples, results, outputs, name), None) for name in further(samples)}
    return {name: value for name, value in scores.items() if value is not None}


def further_chances(samples: Path, results: Series, outputs: list[Port]) -> dict[str, Score]:
    scores = {name: against_chance(*scored(samples, results, outputs, name), None) for name in further(samples)}
    return {name: value for name, value in scores.items() if value}


def against_chance(outputs: Series, labels: Series, metric: Reference | None) -> Score | None:
    if (value := score(outputs, labels, metric)) is None:
        return None
    return _by_shuffling(value, outputs, labels, metric) if metric else _by_frequencies(value, outputs, labels)


def _by_frequencies(value: float, outputs: Series, labels: Series) -> Score:
    predicted, right = Counter[int](), Counter[int]()
    for (scores,), (label,) in zip(outputs.select(places=[0]), labels, strict=True):
        for counter, own in zip((predicted, right), classes(scores, label), strict=True):
            counter.update(dict(zip(*(x.tolist() for x in own.unique(return_counts=True)), strict=True)))
    chance = sum(count * predicted[label] for label, count in right.items()) / right.total() ** 2
    spread = math.sqrt(chance * (1 - chance) / right.total()) if len(right) > 1 else 0
    without = [chance, *[value] * (len(outputs[0]) - 1)]
    return Score(metric="top1", value=value, chance=chance, spread=spread, without=without)


def _by_shuffling(value: float, outputs: Series, labels: Series, metric: Reference) -> Score:
    measure, generator = _measure(metric, labels, len(outputs)), torch.Generator().manual_seed(0)
    stacked = outputs.stacked(len(outputs))
    everything = range(len(stacked))

    def shuffled(which: Container[int]) -> float:
        order = torch.randperm(len(outputs), generator=generator)
        return measure([x[order] if index in which else x.clone() for index, x in enumerate(stacked)])

    draws = [shuffled(everything) for _ in range(_SHUFFLES)]
    chance, spread = statistics.mean(draws), statistics.stdev(draws)
    without = [shuffled([index]) for index in everything] if len(everything) > 1 else [chance]
    return Score(metric=metric.name or str(metric), value=value, chance=chance, spread=spread, without=without)


def _measure(metric: Reference, labels: Series, count: int) -> Callable[[list[Tensor]], float]:
    function = usercode.running(metric)(usercode.load(metric, ("verify", "metric")))

    def measure(outputs: list[Tensor]) -> float:
        result = function(outputs[0] if len(outputs) == 1 else outputs, labels.stacked(count)[0] if labels else None)
        if not (hasattr(result, "__float__") and math.isfinite(result)):
            raise UsageError(f"{metric} returned {result!r}, not a finite number", key=("verify", "metric"))
        return float(result)

    return measure


def classes(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the classes that the scores choose, and the right ones."""
    key = ("data", "evaluation", "labels")
    hint = "for anything but classification, name a function under verify.metric"
    if labels.is_floating_point() and not labels.eq(labels.round()).all():
        raise UsageError("the labels are not class numbers", hint=hint, key=key)
    if not scores.is_floating_point() and scores.numel() == labels.numel():
        return scores.flatten(), labels.flatten()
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
    return scores.argmax(axis).flatten(), labels.flatten()
