"""Gathers statistics of samples: the values of each input, and how many samples differ."""

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from qpipe.facts import Port
from qpipe.facts.model import Span, Spread
from qpipe.worker.frontend.data.records import Array

_MANY = 32


class Tally:
    def __init__(self, port: Port, stored_dtype: str) -> None:
        self.name, self.dtype = port.label, stored_dtype
        self.low, self.high = math.inf, -math.inf
        self.samples = self.values = 0
        self.total = self.squares = 0.0
        self.first_not_finite: int | None = None
        self.varies, self.whole = False, True

    def add(self, converted: Array) -> None:
        if not self.samples:
            self.first = converted
        self.varies = self.varies or not np.array_equal(converted, self.first)
        finite = np.isfinite(converted)
        values = converted if finite.all() else converted[finite]
        if values.size < converted.size and self.first_not_finite is None:
            self.first_not_finite = self.samples
        self.samples += 1
        self.values += values.size
        if values.size:
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        wide = values.astype(np.float64).ravel()
        self.total, self.squares = self.total + float(wide.sum()), self.squares + float(wide @ wide)
        self.whole = self.whole and np.array_equal(wide, wide.round())

    def spread(self) -> Spread:
        count = max(self.values, 1)
        return Spread(
            name=self.name,
            low=self.low,
            high=self.high,
            std=math.sqrt(max(0, self.squares / count - (self.total / count) ** 2)),
            first_not_finite=self.first_not_finite,
            varies=self.varies,
            whole_numbers=self.whole,
            stored_dtype=self.dtype,
        )

    def span(self) -> Span:
        low, high = (self.low, self.high) if self.values else (0, 0)
        first = np.unique(self.first)
        start = float(first[0]) if len(first) == 1 and np.isfinite(first[0]) else None
        return Span(dtype=self.dtype, low=low, high=high, start=start)


class Distinct:
    """Counts the samples that differ from each other, until there are many."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()

    def add(self, arrays: Iterable[Array]) -> None:
        if len(self._digests) < _MANY:
            self._digests.add(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest())

    @property
    def count(self) -> int | None:
        return len(self._digests) if len(self._digests) < _MANY else None
