"""Packs allocations into an arena, so that no two overlap while both are needed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from qpipe.facts.lifetimes import aligned

Extent = tuple[int, int]
"""An extent has a start and an end, in bytes."""

_ATTEMPTS = 300
_PAIRS = 2_000_000
"""Large programs get fewer attempts: as many as look at this many pairs of allocations."""


@dataclass
class Allocation:
    size: int
    neighbours: list[int] = field(default_factory=list)
    """These allocations are needed at the same time."""
    barred: list[Extent] = field(default_factory=list)
    slots: list[Extent] = field(default_factory=list)
    """A delegate copies it to or from these places. It lies exactly there, or clear of them."""
    leads: dict[int, int] = field(default_factory=dict)
    """It may overlap each of these neighbours, if it starts at least so many bytes before it."""


def pack(allocations: Sequence[Allocation], bound: int, first: Sequence[int] = ()) -> tuple[list[int], int]:
    """Gives the offsets and the arena's size. It tries first fit in one order after another, until `bound` is met.

    Each order begins with the allocations in `first`.
    """
    best = None
    for order in _orders(allocations):
        offsets, size = _first_fit(allocations, list(dict.fromkeys([*first, *order])))
        if best is None or size < best[1]:
            best = offsets, size
        if size <= bound:
            break
    assert best
    return best


def _orders(allocations: Sequence[Allocation]) -> Iterator[list[int]]:
    """Puts the largest first, and then perturbs the sizes ever more. It gives the same sequence every time."""
    if any(x.leads for x in allocations):
        # Each of a run of such allocations lies below the one before it, so the last comes first.
        yield sorted(range(len(allocations)), key=lambda at: (not allocations[at].leads, -at))
    generator, pairs = random.Random(0), sum(len(x.neighbours) + 1 for x in allocations)
    for attempt in range(max(2, min(_ATTEMPTS, _PAIRS // max(pairs, 1)))):
        weights = [x.size * generator.uniform(1, 1 + attempt / 8) for x in allocations]
        yield sorted(range(len(allocations)), key=weights.__getitem__, reverse=True)


def _first_fit(allocations: Sequence[Allocation], order: list[int]) -> tuple[list[int], int]:
    extents: dict[int, Extent] = {}
    for index in order:
        allocation = allocations[index]
        taken = list(allocation.barred)
        for other in (x for x in allocation.neighbours if x in extents):
            start, end = extents[other]
            if other in allocation.leads:
                start += allocation.size - allocation.leads[other]
            taken.append((start, start + allocations[other].leads[index] if index in allocations[other].leads else end))
        offset = _lowest_free(allocation, taken)
        extents[index] = offset, offset + allocation.size
    return [extents[index][0] for index in sorted(extents)], max((end for _, end in extents.values()), default=0)


def _lowest_free(allocation: Allocation, taken: list[Extent]) -> int:
    """Prefers the allocation's own slot, where the runtime's copy has nothing to move."""
    size = allocation.size
    for own in allocation.slots:
        others = (*taken, *(slot for slot in allocation.slots if slot != own))
        if own[0] == aligned(own[0]) and all(end <= own[0] or own[0] + size <= start for start, end in others):
            return own[0]
    offset = 0
    for start, end in sorted((*taken, *allocation.slots)):
        if offset + size <= start:
            break
        offset = max(offset, aligned(end))
    return offset
