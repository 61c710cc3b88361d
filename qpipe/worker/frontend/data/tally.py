"""What the values of an input are like, over all samples."""

import math

import numpy as np

from qpipe.facts import Port
from qpipe.facts.model import Spread
from qpipe.worker.frontend.data.records import Array


class Tally:
    def __init__(self, port: Port) -> None:
        self.name = port.label
        self.low, self.high = math.inf, -math.inf
        self.samples = self.values = 0
        self.total = self.squares = 0.0
        self.first_not_finite: int | None = None
        self.varies, self.whole = False, True

    def add(self, stored: Array, converted: Array) -> None:
        if not self.samples:
            self.first, self.dtype = converted, stored.dtype.name
        self.varies = self.varies or not np.array_equal(converted, self.first)
        values = converted[np.isfinite(converted)].astype(np.float64)
        if values.size < converted.size and self.first_not_finite is None:
            self.first_not_finite = self.samples
        self.samples += 1
        self.values += values.size
        self.low, self.high = values.min(initial=self.low), values.max(initial=self.high)
        self.total, self.squares = self.total + values.sum(), self.squares + np.square(values).sum()
        self.whole = self.whole and np.array_equal(values, values.round())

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
