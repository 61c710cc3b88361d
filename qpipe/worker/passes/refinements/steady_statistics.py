from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, origins, patterns
from qpipe.worker.quantize import observers, ranges

_NORMS = ("layer_norm", "rms_norm", "group_norm", "instance_norm")
_FAINT = 1 / 1024
_ROOM_FOR_A_MEAN = 1 / 16
"""A mean with this share of its input's range adds a 256th to that one's noise."""
_STEADY = 0.95
_ROOM_FOR_A_VARIANCE = 1.25


class SteadyStatistics(Fix):
    """Widens the ranges of a norm's mean and variance where its input is normalized already.

    They are then 0 and 1 on every sample in float. Rounding moves them, and ranges that were taken from the float model
    would clip much of that.
    """

    name = "steady-statistics"
    kind = "refinement"
    point = "calibrated"
    satisfies = "saturation"
    after = ("range-margin",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        groups, fixed = observers.groups(module), graphs.constants(module) | observers.at_coded_ports(module)
        observer_at = {place: x for x, places in groups.items() for place in places if observers.is_calibrated(x)}
        for observer, places in groups.items():
            origin = origins.of(maker := graphs.unobserved(places[0]))
            if not (origin and origin.op in _NORMS and observers.is_calibrated(observer) and fixed.isdisjoint(places)):
                continue
            differences = [
                x for reader in patterns.readers(places[0]) if graphs.is_call(reader, "sub") for x in reader.users
            ]
            centred = min((_peak(observer_at[x]) for x in differences if x in observer_at), default=0)
            if _peak(observer) < _FAINT * centred:
                yield maker
                ranges.choose(observer, -_ROOM_FOR_A_MEAN * centred, _ROOM_FOR_A_MEAN * centred)
            elif observer.min_val > _STEADY * observer.max_val:
                yield maker
                ranges.choose(observer, 0, _ROOM_FOR_A_VARIANCE * float(observer.max_val))


def _peak(observer: Any) -> float:
    return max(-float(observer.min_val), float(observer.max_val))
