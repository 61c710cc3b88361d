from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import eager, graphs
from qpipe.worker.quantize import observers

_ENOUGH_STEPS = {torch.int8: 32, torch.uint8: 32, torch.int16: 1024}


class SmallValues(Fix):
    """Lets a tensor of very small values have a scale to match.

    Calibration never chooses a scale below a floor, which for 16-bit activations is 2^-12. Values around 0.001 then get
    a handful of integers, and `a16w8` comes out worse than `a8w8`. The floor is lowered for such tensors, as far as the
    32-bit bias of the next layer allows.
    """

    name = "small-values"
    point = "prepared"
    satisfies = "quantization-error"
    after = ("fixed-scale", "state-read", "*")  # they settle which tensors share an observer

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        fixed = graphs.constants(module)
        groups = {
            observer: places
            for observer, places in observers.groups(module).items()
            if observers.is_calibrated(observer) and not all(graphs.unobserved(place) in fixed for place in places)
        }
        for observer, peak in _small_peaks(module, groups, context).items():
            places = groups[observer]
            floor = max(
                peak * 2**-17, 2**-40, *(_least_scale(module, user) for place in places for user in place.users)
            )
            if floor < observer.eps:
                observer.eps.fill_(floor)
                yield graphs.source(places[0])
            else:
                yield Declined(graphs.source(places[0]), "the bias of the next layer would overflow 32 bits")


def _small_peaks(module: GraphModule, groups: dict[Any, list[Node]], context: Context) -> dict[Any, float]:
    """Gives the largest magnitude on any sample, for the observers whose epsilon leaves it too few steps."""
    peaks = dict.fromkeys(groups, 0.0)
    enough = {observer: float(observer.eps) * _ENOUGH_STEPS.get(observer.dtype, 0) for observer in groups}

    def watch(observer: Any) -> eager.Tap:
        def note(x: Tensor) -> Tensor:
            if peaks[observer] < enough[observer] and x.numel():
                peaks[observer] = max(peaks[observer], float(x.abs().max()))
            return x

        return note

    taps = {place: watch(observer) for observer, places in groups.items() for place in places}
    for _ in eager.run(observers.bypassed(eager.tapped(module, taps)), context.samples()):
        if all(peaks[observer] >= enough[observer] for observer in groups):
            break  # no further sample can make one small again
    return {observer: peak for observer, peak in peaks.items() if 0 < peak < enough[observer]}


def _least_scale(module: GraphModule, user: Node) -> float:
    """A bias is stored in units of the input's scale times the weight's."""
    parameters = (
        [graphs.unobserved(x) for x in user.all_input_nodes[1:]] if graphs.is_call(user, *MATRIX_PRODUCTS) else []
    )
    if len(parameters) != 2 or any(x.op != "get_attr" for x in parameters):
        return 0
    weight, bias = (graphs.attribute(module, x).abs() for x in parameters)
    per_channel = weight.flatten(1).amax(1) if len(weight) == len(bias) else weight.max()
    return float((bias / (per_channel / 127).clamp(min=2**-16)).max()) * 2**-29
