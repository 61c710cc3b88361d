"""Chooses `limit` samples from all over the data, and the same ones every time.

Data is often sorted by class, so its first samples will not do. Nor will every nth, where the classes take turns.
Multiples of an irrational number are spread evenly, and fall in with no period.
"""

import heapq
import itertools
import math
import pickle
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from qpipe.worker.frontend.data.records import Record

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def spread(count: int, most: int) -> Sequence[int]:
    """Picks one of `count` positions from each of `most` equal parts, in order."""
    if count <= most:
        return range(count)
    parts = itertools.pairwise(part * count // most for part in range(most + 1))
    return [start + int(part * math.sqrt(2) % 1 * (stop - start)) for part, (start, stop) in enumerate(parts)]


def limited(records: Iterable[Record], limit: int, has_state: bool) -> Iterator[Record]:
    """Picks records, in their own order. Sequences are taken whole, except one that is cut to meet the limit."""
    rest = iter(records)
    if (first := next(rest, None)) is None:
        return
    rest = itertools.chain([first], rest)
    if not has_state:
        yield from _reservoir(([record] for record in rest), limit)
    elif first.starts:
        yield from _reservoir((list(itertools.islice(sequence, limit)) for sequence in _sequences(rest)), limit)
    else:  # all of it is one sequence
        yield from itertools.islice(rest, limit)


def _sequences(records: Iterable[Record]) -> Iterator[Iterator[Record]]:
    number = 0

    def number_of(record: Record) -> int:
        nonlocal number
        return (number := number + record.starts)

    return (sequence for _, sequence in itertools.groupby(records, number_of))


class _Candidate(NamedTuple):
    priority: float
    position: int
    length: int
    offset: int


def _reservoir(sequences: Iterable[list[Record]], limit: int) -> Iterator[Record]:
    """Picks in one pass, with the candidates on disk. It keeps each class, unless there are more than the limit."""
    heap: list[_Candidate] = []
    by_class: dict[Hashable, _Candidate] = {}
    held = 0
    with tempfile.TemporaryFile() as file:
        for position, sequence in enumerate(sequences):
            candidate = _Candidate(-(position * _GOLDEN_RATIO % 1), position, len(sequence), file.tell())
            own = sequence[-1].class_key
            leads_class = len(by_class) <= limit and (own not in by_class or candidate > by_class[own])
            if not (leads_class or held < limit or candidate > heap[0]):
                continue
            pickle.dump(sequence, file)
            if leads_class:
                by_class[own] = candidate
            heapq.heappush(heap, candidate)
            held += candidate.length
            while held - heap[0].length >= limit:
                held -= heapq.heappop(heap).length
        ranked = sorted(by_class.values(), reverse=True) if len(by_class) <= limit else []
        for candidate in sorted(_filling(ranked + sorted(heap, reverse=True), limit), key=lambda x: x.position):
            file.seek(candidate.offset)
            yield from pickle.load(file)[: candidate.length]


def _filling(ranked: list[_Candidate], room: int) -> Iterator[_Candidate]:
    for candidate in dict.fromkeys(ranked):
        if room > 0:
            yield candidate._replace(length=min(candidate.length, room))
        room -= candidate.length
