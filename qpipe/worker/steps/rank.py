"""Measures for `scheme: auto` what each layer would lose and save with fewer bits, and each tensor gain with more."""

import glob
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

from qpipe.facts import Origin
from qpipe.facts.precision import RankedLayer, RankedTensor, RankingFacts
from qpipe.jobs import Rank
from qpipe.spec.quantizer_section import Rule
from qpipe.worker.analysis import ranking
from qpipe.worker.ir import graphs, origins, products
from qpipe.worker.quantize import observers
from qpipe.worker.quantize.recovery import lockstep, rounding
from qpipe.worker.quantize.recovery.rounding import Rounded
from qpipe.worker.quantize.simulation import Simulation
from qpipe.worker.quantize.weights import Weight
from qpipe.worker.steps.preparation import Preparation

_SAMPLES = 64
_BITS = range(2, 9)


@torch.no_grad()
def run(job: Rank, out: Path) -> RankingFacts:
    work = Preparation(job)
    naming = _Naming(work)
    module, weights, split = work.simulated_graph(job.ranges)
    exact = Simulation(module, weights=False, activations=False)
    moments = lockstep.float_moments(weights if job.recovers else [], exact, work.samples, split.fitting)
    free, options = _free_units(weights, work), dict[Weight, dict[int, Rounded]]()
    for weight in weights:
        seen, widths = moments.pop(weight, None), _BITS if any(weight in unit for unit in free) else [weight.bits]
        fit = rounding.Fit(weight, seen) if seen and seen.are_finite else None
        options[weight] = {bits: fit.rounded(bits) if fit else rounding.nearest(weight, bits) for bits in widths}
    simulation = Simulation(module, weights=False, activations=True)
    noises = ranking.measure(simulation, options, work.samples, split.some(_SAMPLES))

    def layer(unit: list[Weight]) -> RankedLayer:
        widths = options[unit[0]]
        return RankedLayer(
            rules=naming.rules([call for weight in unit for call in weight.calls]) if unit in free else [],
            weights=sum(weight.value.numel() for weight in unit),
            noise={bits: sum(noises.of_weights[x][bits] for x in unit) for bits in widths},
            bytes={bits: sum(_bytes(x, options[x][bits], bits, work) for x in unit) for bits in widths},
        )

    tensors = [
        RankedTensor(rules=naming.rules(calls), noise=noise)
        for places, calls in _tensors(module, work)
        if (noise := sum(noises.of_places.get(place, 0) for place in places))
    ]
    settled = [[weight] for weight in weights if len(options[weight]) == 1]
    return RankingFacts(layers=list(map(layer, free + settled)), tensors=sorted(tensors, key=lambda x: -x.noise))


def _free_units(weights: list[Weight], work: Preparation) -> list[list[Weight]]:
    """Groups the weights whose bits the spec leaves open. Those of one call go together, since no rule parts them."""
    units: list[tuple[set[Origin | None], list[Weight]]] = []
    for weight in weights:
        calls = {origins.of(call) for call in weight.calls}
        joined = [unit for unit in units if unit[0] & calls]
        units = [unit for unit in units if not unit[0] & calls]
        units.append((calls.union(*(x for x, _ in joined)), [*(x for _, unit in joined for x in unit), weight]))

    def is_free(call: Node) -> bool:
        return bool(origins.of(call)) and not (
            work.settings.weight_bits or work.overrides.last_match(call, lambda x: x.bits)
        )

    return [unit for _, unit in units if all(is_free(call) for weight in unit for call in weight.calls)]


def _bytes(weight: Weight, rounded: Rounded, bits: int, work: Preparation) -> int:
    call, taps = weight.calls[0], weight.value.shape[2:].numel()
    codes = products.as_matrices(call, rounded.codes).flatten(0, 1).unflatten(1, (-1, taps)).mT
    return work.backend.weight_bytes(codes, bits, is_depthwise=products.groups(call) > 1 and codes.shape[2] == 1)


def _tensors(module: GraphModule, work: Preparation) -> Iterator[tuple[list[Node], list[Node]]]:
    """Yields the places that share a scale, and the calls that have to be widened for them, if they can be."""
    ports = observers.at_coded_ports(module)
    for observer, places in observers.groups(module).items():
        makers = (x for place in places for x in graphs.reachable(graphs.source(place), _unrounded_inputs))
        around = [x for x in (*makers, *(user for place in places for user in place.users)) if graphs.schema(x)]
        # The others take their scale from their neighbours.
        calls = [x for x in around if not graphs.moves_data(x) and not graphs.clamp_bounds(x)]
        is_free = all(origins.of(x) and work.plan.choose(x) and not work.overrides.last_match(x) for x in calls)
        yield places, calls if is_free and observer.dtype == torch.int8 and ports.isdisjoint(places) else []


def _unrounded_inputs(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if x.op == "call_function" and graphs.is_float(x)]


class _Naming:
    """A module's name reads better, but picks a call only if it is the module's only one."""

    def __init__(self, work: Preparation) -> None:
        modules = [origin.module for origin in origins.distinct(graphs.calls(work.float_graph()))]
        enclosing = Counter(".".join(x.split(".")[:depth]) for x in modules for depth in range(1, x.count(".") + 2))
        self._leaves = {name for name in modules if name and enclosing[name] == 1 and glob.escape(name) == name}

    def rules(self, calls: list[Node]) -> list[Rule]:
        return [
            Rule(module=x.module) if x.module in self._leaves else Rule(call=x.node) for x in origins.distinct(calls)
        ]
