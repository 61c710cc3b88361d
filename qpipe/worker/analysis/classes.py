"""Finds classes that the float model gets and a quantized one loses. An average over all samples hides a rare one."""

import math
from collections import Counter

import torch
from torch import Tensor

from qpipe.facts.numerics import LostClass
from qpipe.worker.analysis import accuracy, batches, scoring
from qpipe.worker.frontend.data.series import Series

_FEWEST = 3
_BY_CHANCE = 1e-3
"""A loss counts if chance, at the other classes' rate of loss, explains it with less than this probability."""
_CLEAR = 4
"""A choice is clear if the best score leads by this many times the median error."""
_MOST_CLASSES = 1 << 16
"""Integers with more values than this are computed values, and not classes."""


class _Tally:
    def __init__(self) -> None:
        self.samples, self.in_float, self.missed, self.gained = (Counter[int]() for _ in range(4))

    def add(self, classes: Tensor, in_float: Tensor, found: Tensor) -> None:
        """Counts samples or elements, given each one's class and whether the float and the quantized model find it."""
        masks = torch.ones_like(found), in_float, in_float & ~found, found & ~in_float
        for counter, own in zip((self.samples, self.in_float, self.missed, self.gained), masks, strict=True):
            labels, counts = classes[own].long().unique(return_counts=True)
            counter.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))

    def lost(self) -> list[LostClass]:
        """Lists the lost classes, the worst first."""
        all_missed, all_in_float, lost = self.missed.total(), self.in_float.total(), []
        for label, missed in self.missed.items():
            in_float, net = self.in_float[label], missed - self.gained[label]
            elsewhere = (all_missed - missed + 1) / (all_in_float - in_float + 2)
            if net >= _FEWEST and _chance(missed, in_float, elsewhere) * len(self.samples) < _BY_CHANCE:
                lost += [LostClass(label=label, samples=self.samples[label], in_float=in_float, found=in_float - net)]
        return sorted(lost, key=lambda x: (-x.drop, x.label))


def _chance(misses: int, trials: int, rate: float) -> float:
    """Returns Chernoff's bound on the probability of at least this many misses."""
    if (share := misses / trials) <= rate:
        return 1
    divergence = sum(p * math.log(p / q) for p, q in ((share, rate), (1 - share, 1 - rate)) if p)
    return math.exp(-trials * divergence)


def by_labels(floats: Series, actual: Series, labels: Series) -> list[LostClass]:
    """Finds the lost classes of the first output by its labels. Without labels, none is lost."""
    tally = _Tally()
    sides = floats.select(places=[0]), actual.select(places=[0]), labels
    for (expected,), (got,), (label,) in zip(*sides, strict=False):
        (in_float, right), (found, _) = (accuracy.classes(scores, label) for scores in (expected, got))
        tally.add(right, in_float == right, found == right)
    return tally.lost()


def can_be_classes(floats: Series, output: int) -> bool:
    """Tells whether an output is one row of scores, or one index. A batch of rows counts too."""
    (first,) = floats.select(places=[output])[0]
    if not first.is_floating_point():
        return first.numel() == 1
    is_one_row = first.numel() == max(first.shape, default=1) > 1
    return not floats.varies(output) and (is_one_row or (first.dim() == 2 and first.shape[1] > 1))


def agreement(floats: Series, actual: Series, output: int) -> float:
    """Gives the share of samples on which two runs choose one class."""

    def chosen(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x.flatten()
        return x.argmax(-1) if x.numel() > max(x.shape) else x.argmax()[None]

    same = total = 0
    for (expected,), (got,) in zip(*(x.select(places=[output]) for x in (floats, actual)), strict=True):
        wanted = chosen(expected)
        if got.numel() == expected.numel():
            same += int((wanted == chosen(got.reshape(expected.shape).to(expected.dtype))).sum())
        total += len(wanted)
    return same / total


def agreement_by_labels(floats: Series, actual: Series, labels: Series) -> float | None:
    """Gives that share for a first output of any shape, since its labels show which axis has the classes."""
    same = total = 0
    for (expected,), (got,), (label,) in zip(
        floats.select(places=[0]), actual.select(places=[0]), labels, strict=False
    ):
        (wanted, _), (found, _) = (accuracy.classes(scores, label) for scores in (expected, got))
        same, total = same + int((wanted == found).sum()), total + len(wanted)
    return same / total if total else None


def of_scores(floats: Series, actual: Series, output: int) -> list[LostClass]:
    """Finds the lost classes of an output that is one row of scores, where the float model chooses clearly."""
    (first,) = floats.select(places=[output])[0]
    if floats.varies(output) or not first.dim() or not first.numel() == first.shape[-1] > 1:
        return []
    rows = []
    for expected, got in batches.of_output(output, floats, actual):
        (best, chosen), errors = expected.flatten(1).topk(2), scoring.difference(expected, got).flatten(1).abs()
        rows.append((chosen[:, 0], got.flatten(1).argmax(1), best[:, 0] - best[:, 1], errors.amax(1)))
    wanted, found, leads, errors = map(torch.cat, zip(*rows, strict=True))
    is_clear, tally = leads > _CLEAR * errors.median(), _Tally()
    tally.add(wanted[is_clear], is_clear[is_clear], (found == wanted)[is_clear])
    return tally.lost()


def of_choice(floats: Series, bounds: Series, output: int) -> list[LostClass]:
    """Finds the lost classes of an index or a mask. An element is missed only if no rounding could make it right."""
    tally = _Tally()
    for (wanted,), (low, high) in zip(floats.select(places=[output]), bounds, strict=True):
        tally.add(wanted, torch.ones_like(wanted, dtype=torch.bool), (low <= wanted) & (wanted <= high))
        if len(tally.samples) > _MOST_CLASSES:
            return []
    return tally.lost()
