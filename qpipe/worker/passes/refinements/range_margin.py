import math
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, origins
from qpipe.worker.quantize import observers, ranges, tails

_WORTHWHILE = 1.05
"""A range that would grow by less keeps the observer's choice, which also trims outliers."""
_FLAT_BEYOND = {"softmax": (0, 0), "tanh": (3, 3), "sigmoid": (6, 6), "exp": (6, math.inf)}
"""Beyond these distances below and above zero, clipping the argument changes next to nothing."""


class RangeMargin(Fix):
    """Widens quantization ranges that were calibrated on so few values that new samples would be clipped.

    A range ends at the furthest value that calibration has seen. For a tensor of four values and 64 samples, one new
    sample in thirty goes further, and that costs far more than rounding does. Each end is moved out to where clipping
    and rounding together are least, judged from how the furthest samples are spread.

    It leaves alone the ranges of `minmax` and `percentile` observers, and those of integer inputs and outputs, whose
    scales firmware may have compiled in.
    """

    name = "range-margin"
    kind = "refinement"
    point = "calibrated"
    satisfies = "quantization-error"

    below_db: Annotated[float, Field(gt=0)] = 30
    """It acts if clipping alone is expected to leave any tensor with less than this SQNR."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        seen = {
            observer: {place: found for place in places if (found := tails.seen(place))}
            for observer, places in observers.groups(module).items()
            if type(observer) is HistogramObserver
        }
        seen = {observer: places for observer, places in seen.items() if places}
        if all(_clipping_share(*pair) < 10 ** (-self.below_db / 10) for pair in seen.items()):
            return
        ports = observers.at_coded_ports(module)
        for observer, places in seen.items():
            if ports.isdisjoint(places) and _widen(observer, places):
                yield graphs.source(next(iter(places)))


def _ends(observer: Any) -> list[float]:
    """Tells how far below and above zero an observer has seen. A range always holds zero."""
    return [max(-float(observer.min_val), 0), max(float(observer.max_val), 0)]


def _clipping_share(observer: Any, places: dict[Node, tails.Seen]) -> float:
    """Gives the clipping noise over the signal. Tensors that share a range are mostly copies, so the worst counts."""

    def noise(place: Node, seen: tails.Seen) -> float:
        sides = zip(seen.tails(), _ends(observer), _limits(place), strict=True)
        return sum(tail.clipping_noise(end) for tail, end, limit in sides if 0 < tail.end <= end < limit)

    return max(noise(place, seen) * seen.values / seen.squares for place, seen in places.items())


def _widen(observer: Any, places: dict[Node, tails.Seen]) -> bool:
    ends, span = _ends(observer), sum(_ends(observer))
    for place, seen in places.items():
        for side, (tail, limit) in enumerate(zip(seen.tails(), _limits(place), strict=True)):
            if tail.end > 0:  # a tensor that has had one sign may have no other
                ends[side] = max(ends[side], min(tail.best_end(span), limit))
    if is_wider := sum(ends) > _WORTHWHILE * span:
        ranges.choose(observer, -ends[0], ends[1])
    return is_wider


def _limits(place: Node) -> tuple[float, float]:
    """Tells how far below and above zero a range is of any use."""
    maker = graphs.unobserved(place)
    low, high = graphs.clamp_bounds(maker) or (-math.inf, math.inf)
    if later := observers.bounds(place):
        low, high = max(low, later[0]), min(high, later[1])
    if graphs.is_call(maker, "softmax", "tanh", "sigmoid"):
        low, high = -1, 1
    flat = [_FLAT_BEYOND.get(_function(user, maker), (math.inf, math.inf)) for user in place.users]
    return min(-low, max((x[0] for x in flat), default=0)), min(high, max((x[1] for x in flat), default=0))


def _function(user: Node, maker: Node) -> str:
    """Names the function that reads a tensor. Arm's quantizer has decomposed a softmax by now."""
    origin = origins.of(user)
    return "softmax" if origin and origin.op == "softmax" and origin != origins.of(maker) else origins.op_name(user)
