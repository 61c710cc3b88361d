"""Predicts how far a tensor will go on samples that calibration has not seen.

A new sample passes the furthest of n others once in n + 1 times, whatever their distribution. How far it then goes is
read from the gaps between the furthest few, on the assumption that the tail falls off exponentially.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs
from qpipe.worker.quantize import observers

_KEY = "qpipe_seen"
_STEPS = 255
_FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class Tail:
    """Describes one end of a tensor's values, with the sign that makes it the upper one."""

    end: float
    length: float
    """A value that passes the end goes so far beyond it, on average."""
    chance: float
    """A value passes the end with this probability."""

    def clipping_noise(self, end: float) -> float:
        """Gives the mean squared error, in a range that reaches at least as far."""
        return 2 * self.chance * self.length**2 * math.exp((self.end - end) / self.length) if self.length else 0

    def best_end(self, span: float) -> float:
        """Finds where a further step outwards adds as much rounding noise as it saves in clipping."""
        worth = 12 * _STEPS**2 * self.chance * self.length / span
        return self.end + self.length * math.log(worth) if worth > 1 else self.end


@dataclass
class Seen:
    """Records what passed one place during calibration."""

    lows: list[float] = field(default_factory=list)
    highs: list[float] = field(default_factory=list)
    squares: float = 0
    values: int = 0

    def add(self, x: Tensor) -> None:
        if x.numel() and x.is_floating_point():
            low, high = x.aminmax()
            self.lows.append(float(low))
            self.highs.append(float(high))
            self.squares += float(x.norm()) ** 2
            self.values += x.numel()

    def tails(self) -> tuple[Tail, Tail]:
        return self._tail(-np.array(self.lows)), self._tail(np.array(self.highs))

    def _tail(self, peaks: Any) -> Tail:
        *furthest, threshold = np.sort(peaks)[::-1][: 1 + math.ceil(2 * math.sqrt(len(peaks)))]
        return Tail(float(furthest[0]), float(np.mean(furthest) - threshold), 1 / self.values)


def watch(prepared: GraphModule) -> None:
    """Has each observer of an activation note what passes it."""
    fixed = graphs.constants(prepared)
    for observer, places in observers.groups(prepared).items():
        if observers.is_calibrated(observer):
            for place in places:
                place.meta[_KEY] = Seen()
            observer.register_forward_pre_hook(_in_turn(places, fixed))


def _in_turn(places: list[Node], fixed: set[Node]) -> Any:
    """An observer that several places share is called for each, in the order of the graph."""
    turns = itertools.cycle(places)

    def note(_: object, inputs: tuple[Tensor]) -> None:
        if (place := next(turns)) not in fixed:
            place.meta[_KEY].add(inputs[0])

    return note


def seen(place: Node) -> Seen | None:
    """Gives what passed a place, if there is enough of it to tell anything from."""
    found: Seen | None = place.meta.get(_KEY)
    return found if found and len(found.highs) >= _FEWEST_SAMPLES and 0 < found.squares < math.inf else None
