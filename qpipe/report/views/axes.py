"""Lays out a plot and its axes, in the units of its SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class PlotAxis:
    title: str
    low: float
    high: float
    step: float
    start: int
    end: int

    def at(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.low + index * self.step for index in range(round((self.high - self.low) / self.step) + 1))
        return [(self.at(value), f"{value:,.{max(0, -math.floor(math.log10(self.step)))}f}") for value in values]


@dataclass(frozen=True)
class Plot:
    x: PlotAxis
    y: PlotAxis
    dots: Sequence[tuple[float, float, object]]
    line: str
    """This holds the points of an SVG polyline."""
    labels: Sequence[tuple[float, float, str]] = ()


def _spanning(title: str, values: list[float], start: int, end: int) -> PlotAxis:
    """Makes an axis whose ticks fall on 1, 2 or 5 times a power of ten."""
    span = max(values) - min(values) or abs(values[0]) / 10 or 1
    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
    low, high = math.floor(min(values) / step - 0.1) * step, math.ceil(max(values) / step + 0.1) * step
    return PlotAxis(title, low, high, step, start, end)


across = partial(_spanning, start=84, end=970)
up = partial(_spanning, start=326, end=20)
