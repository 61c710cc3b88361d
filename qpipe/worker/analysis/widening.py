"""Orders the calls that could get 16 bits, by the noise that each removes for the work that it adds.

A reader gets a tensor in 16 bits if it is wide itself, and the tensor's makers either are wide or can write any width.
Where a tensor is written in one width and read in the other, a conversion is counted.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

Call = TypeVar("Call")
_MEASURED_DB = range(12, 44, 4)
"""The noise is measured where it is predicted to reach each of these."""


@dataclass(frozen=True, eq=False)
class NarrowOperand(Generic[Call]):
    """Describes a tensor that has 8 bits."""

    needs: tuple[Call, ...]
    """It is written in 16 bits if these makers are wide. If there are none, its readers decide."""
    noises: Mapping[tuple[Call, ...], float]
    """Each of its readings stops adding its noise once these calls are wide."""
    readers: tuple[Call | None, ...]
    """None stands for one that cannot be widened."""
    conversion: float

    def noise(self, wide: Set[Call]) -> float:
        return sum(noise for calls, noise in self.noises.items() if not wide >= {*calls})

    def is_wide(self, wide: Set[Call]) -> bool:
        return wide >= {*self.needs} if self.needs else any(x in wide for x in self.readers)

    def work(self, wide: Set[Call]) -> float:
        is_wide = self.is_wide(wide)
        return self.conversion if any((x in wide) != is_wide for x in self.readers) else 0


@dataclass(frozen=True)
class WideningStep(Generic[Call]):
    calls: list[Call]
    noise: float
    """It removes so much."""
    tensors: int
    """So many tensors have 16 bits after it."""


def order(operands: list[NarrowOperand[Call]], work: Mapping[Call, float]) -> list[WideningStep[Call]]:
    """Lists steps that each make the program more accurate and dearer. `work` is what widening a call adds."""
    greedy = list(_greedy(operands, work))
    totals = list(itertools.accumulate(added for _, _, added in greedy))
    steps, wide, calls, noise = list[WideningStep[Call]](), set[Call](), list[Call](), 0.0
    for at, (own, removed, _) in enumerate(greedy):
        calls, noise = [*calls, *own], noise + removed
        # A later step may remove more conversions than it adds work. Nothing is gained by stopping before that one.
        if totals[at] < min(totals[at + 1 :], default=math.inf):
            wide.update(calls)
            steps.append(WideningStep(calls, noise, sum(x.is_wide(wide) for x in operands)))
            calls, noise = [], 0
    return steps


def _greedy(
    operands: list[NarrowOperand[Call]], work: Mapping[Call, float]
) -> Iterator[tuple[list[Call], float, float]]:
    """Yields the best calls to widen next, with the noise that they remove and the work that they add."""
    around, wide = defaultdict[Call | None, list[NarrowOperand[Call]]](list), set[Call]()
    for operand in operands:
        for call in dict.fromkeys(itertools.chain(operand.needs, operand.readers, *operand.noises)):
            around[call].append(operand)

    def near(calls: Iterable[Call]) -> list[NarrowOperand[Call]]:
        return list(dict.fromkeys(operand for call in calls for operand in around[call]))

    def moves(operand: NarrowOperand[Call]) -> list[tuple[Call, ...]]:
        """Gives the calls for each of its readings alone, and those for all of them."""
        return [*operand.noises, tuple(dict.fromkeys(itertools.chain(*operand.noises)))]

    def effect(move: tuple[Call, ...]) -> tuple[float, float]:
        new, after = [x for x in move if x not in wide], wide.union(move)
        removed = sum(x.noise(wide) - x.noise(after) for x in near(new))
        return removed, sum(work[x] for x in new) + sum(x.work(after) - x.work(wide) for x in near(new))

    effects = {move: effect(move) for operand in operands for move in moves(operand)}
    touching = defaultdict[NarrowOperand[Call], list[tuple[Call, ...]]](list)
    for move in effects:
        for operand in near(move):
            touching[operand].append(move)
    while useful := [move for move, (removed, added) in effects.items() if removed > 0 or added < 0]:
        best = max(useful, key=lambda x: effects[x][0] / effects[x][1] if effects[x][1] > 0 else math.inf)
        yield (new := [x for x in best if x not in wide]), *effects[best]
        wide.update(new)
        effects |= {move: effect(move) for operand in near(new) for move in touching[operand]}


def corrected(
    steps: list[WideningStep[Call]], measure: Callable[[list[int]], Iterable[float]]
) -> list[WideningStep[Call]]:
    """Makes the steps' noises agree with measurements, since errors that share a bias add up to more than their sum.

    `measure` gives the noise that is left after each of some numbers of steps.
    """
    left = np.cumsum([step.noise for step in reversed(steps)])[::-1]
    counts = sorted({int(np.argmax(left <= 10 ** (-db / 10))) for db in _MEASURED_DB} if steps else ())
    if not (counts := [count for count in counts if left[count] > 0]):
        return steps
    ratios = np.log(np.maximum([*measure(counts)], 1e-30) / left[counts])
    # By the noise that was predicted, which falls from step to step.
    factors = np.exp(np.interp(-np.log(np.maximum(left, 1e-30)), -np.log(left[counts]), ratios))
    left = np.maximum.accumulate((left * factors)[::-1])[::-1]
    return [replace(step, noise=float(x)) for step, x in zip(steps, -np.diff(left, append=0), strict=True)]
