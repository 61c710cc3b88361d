"""Says why one rounding loses much, from the values that it is given."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.facts.diagnosis import Cause
from qpipe.worker.analysis import scoring
from qpipe.worker.analysis.losses import Experiments, Suspect, group
from qpipe.worker.ir import graphs, origins, qdq
from qpipe.worker.quantize import observers
from qpipe.worker.quantize.simulation import Samples, Values

Reason = tuple[Cause, str]

_UNLIKE = 8
"""Values that are so many times smaller than their range lose three of their bits."""
_UNEVEN = 4
_FEWEST_VALUES = 4
_STEEP = {"log": "logarithm", "log2": "logarithm", "log10": "logarithm", "rsqrt": "reciprocal", "sqrt": "root"}
_STEEP |= {"reciprocal": "reciprocal"}
_KEEP_ZEROS = ("add", "mean", "sum", "mul", "linear", "matmul", "avg_pool2d", "to")
"""A power that has become 0 stays about 0 through these, as through a bank of filters or an added epsilon."""
_FURTHEST = 12


def of_constants(suspect: Suspect, experiments: Experiments) -> Reason:
    sqnrs = (scoring.sqnr_per_output([[experiments.exact[x]]], [[own]])[0] for x, own in suspect.constants.items())
    return "weights", f"once rounded, they are {min(sqnrs):.0f} dB from their float values"


def of_result(suspect: Suspect, experiments: Experiments, encoding: qdq.Encoding, calibration: Samples) -> Reason:
    """Tries the causes from the most particular to the most general."""
    place, (low, high) = suspect.node, encoding.range
    tensors = _values(place, experiments)
    values = torch.cat([x.flatten() for x in tensors])
    least, most = map(float, values.aminmax())
    span = f"its range is {low:.3g} to {high:.3g}"
    if least < low - encoding.scale or most > high + encoding.scale:
        clipping = Suspect(place, lambda x: x.clamp(low, high))
        if 2 * max(experiments.shares([clipping])) >= max(experiments.shares([suspect])):
            clips = f"it clips, since {span} and it reaches {least:.3g} to {most:.3g}"
            lowest, highest = _extremes(place, experiments, calibration)
            if max(low - lowest, highest - high) >= max(low - least, most - high) / 2:
                return "trimmed", f"{clips}, which calibration took for outliers"
            return "unseen", f"{clips}, which calibration did not see"
    zeros = float(((values != 0) & (values.abs() < encoding.scale / 2)).float().mean())
    if zeros and (steep := _steep_reader(place, signed=least < 0)):
        return (
            "zeros",
            f"{zeros:.1%} of its values round to 0, and the model takes the {steep} of that variance or power",
        )
    is_narrow = _UNLIKE * (max(most, 0) - min(least, 0)) < high - low
    if is_narrow and _shares_its_scale(place, experiments):
        return "shared", f"it shares a scale with larger values, so {span} where it needs {least:.3g} to {most:.3g}"
    mean, deviation = float(values.mean()), float(values.std(correction=0))
    if deviation and abs(mean) > _UNLIKE * deviation:
        return "offset", f"it varies by {deviation:.3g} around {mean:.4g}, in steps of {encoding.scale:.3g}"
    if sizes := _uneven_channels(tensors):
        return "channels", "its channels have unlike sizes under one scale, from {:.3g} to {:.3g}".format(*sizes)
    magnitudes = values[values != 0].abs()
    for share in (0.99, 0.9) if len(magnitudes) else ():
        if _UNLIKE * (usual := float(_quantile(magnitudes, share))) < max(-low, high):
            return "outliers", f"a few outliers set its scale, so {span} while {share:.0%} of it is within {usual:.3g}"
    return "steps", f"its steps of {encoding.scale:.3g} are too coarse for what is computed from it"


def _values(place: Node, experiments: Experiments) -> list[Tensor]:
    """Gives what a place gets in the float graph, without what later operators would drop."""
    found, bounds = list[Tensor](), observers.bounds(place) or (-math.inf, math.inf)

    def note(node: Node, values: Values) -> None:
        if node is place:
            found.append(values[node].clamp(*bounds).nan_to_num())

    experiments.run([], note)
    return found


def _extremes(place: Node, experiments: Experiments, samples: Samples) -> tuple[float, float]:
    ends = [0.0]

    def note(node: Node, values: Values) -> None:
        if node is place and values[node].numel():
            ends.extend(map(float, values[node].aminmax()))

    for _ in experiments.only([]).run(samples(), range(sum(1 for _ in samples())), note):
        pass
    return min(ends), max(ends)


def _steep_reader(place: Node, *, signed: bool) -> str | None:
    """Names a function that is steep at 0 and gets these values, or their squares if they are `signed`."""
    reached = {(place, signed)}
    for _ in range(_FURTHEST):
        steps, reached = [(x, user, signed) for x, signed in reached for user in x.users], set()
        for node, user, signed in sorted(steps):
            if not signed and (name := _steep(user, node)):
                return name
            if _squares(user):
                reached.add((user, False))
            elif user.op == "call_module" or graphs.moves_data(user) or graphs.clamp_bounds(user):
                reached.add((user, signed))
            elif graphs.is_call(user, *_KEEP_ZEROS) and not signed:
                reached.add((user, False))
    return None


def _steep(call: Node, operand: Node) -> str | None:
    if graphs.is_call(call, "div") and call.args[1] is operand:
        return "reciprocal"
    if graphs.is_call(call, "pow") and isinstance(power := call.args[1], int | float) and power < 1:
        return "root" if power > 0 else "reciprocal"
    return _STEEP.get(origins.op_name(call)) if call.op == "call_function" else None


def _squares(call: Node) -> bool:
    if graphs.is_call(call, "mul") and isinstance(call.args[0], Node) and isinstance(call.args[1], Node):
        return graphs.unobserved(call.args[0]) is graphs.unobserved(call.args[1])
    return graphs.is_call(call, "square", "abs") or (graphs.is_call(call, "pow") and bool(call.args[1] == 2))


def _shares_its_scale(place: Node, experiments: Experiments) -> bool:
    others = (x for x in experiments.suspects if x.rounding and x.node is not place)
    return any(group(x.node) is group(place) for x in others if not x.is_repeated)


def _uneven_channels(tensors: list[Tensor]) -> tuple[float, float] | None:
    """Gives the least and the greatest peak of any channel, if their usual values differ much too."""
    found, rank = [], tensors[0].dim()
    for axis in {1, rank - 1} if rank > 1 else ():
        rows = [x.movedim(axis, 0).flatten(1).abs() for x in tensors if x.shape[axis] == tensors[0].shape[axis]]
        if (channels := torch.cat(rows, 1)).shape[1] >= _FEWEST_VALUES:
            sizes = _quantile(channels, 0.9)
            if len(sizes := sizes[sizes > 0]) > 1:
                found.append((float(sizes.max() / _quantile(sizes, 0.25)), channels.amax(1)))
    ratio, peaks = max(found, key=lambda pair: pair[0], default=(0, torch.zeros(0)))
    return (float(peaks[peaks > 0].min()), float(peaks.max())) if ratio > _UNEVEN else None


def _quantile(values: Tensor, share: float) -> Tensor:
    """Works along the last axis. PyTorch's own refuses large tensors."""
    return values.kthvalue(max(int(share * values.shape[-1]), 1)).values
