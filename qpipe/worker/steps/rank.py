"""Measures what each layer would lose and save with fewer bits, and each tensor gain with more."""

import glob
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.fx import Node

from qpipe.facts import Origin
from qpipe.facts.precision import RankedLayer, RankingFacts, Widening
from qpipe.jobs import Rank
from qpipe.spec.quantizer_section import Rule
from qpipe.worker.analysis import ranking, widening
from qpipe.worker.ir import graphs, origins, products
from qpipe.worker.quantize.recovery import lockstep, rounding
from qpipe.worker.quantize.recovery.rounding import Rounded
from qpipe.worker.quantize.simulation import Simulation
from qpipe.worker.quantize.weights import Weight
from qpipe.worker.steps.operands import Operands
from qpipe.worker.steps.preparation import Preparation

_SAMPLES, _SIMULATED_SAMPLES = 64, 16
_BITS = range(2, 9)
_LEFT_BY_RECOVERY = 0.25
"""Recovery is taken to leave this share of the noise of 8-bit weights, which saves fitting them here."""


@torch.no_grad()
def run(job: Rank, out: Path) -> RankingFacts:
    work = Preparation(job)
    naming = _Naming(work)
    module, weights, split = work.simulated_graph(job.ranges)
    exact = Simulation(module, weights=False, activations=False)
    free = _free_units(weights, work) if job.chooses_weights else []
    widths = {x: _BITS if any(x in unit for unit in free) else [x.bits] for x in weights}
    fitted = [x for x in weights if job.recovers and min(widths[x]) < 8]
    moments = lockstep.float_moments(fitted, exact, work.samples, split.fitting)
    options = dict[Weight, dict[int, Rounded]]()
    for weight in weights:
        seen = moments.pop(weight, None)
        fit = rounding.Fit(weight, seen) if seen and seen.are_finite else None
        options[weight] = {
            bits: fit.rounded(bits) if fit else rounding.nearest(weight, bits) for bits in widths[weight]
        }
    operands = Operands(module, work)
    noises = ranking.measure(exact, operands.roundings, options, work.samples, split.some(_SAMPLES))

    def noise(weight: Weight, bits: int) -> float:
        return noises.of_weights[weight][bits] * (_LEFT_BY_RECOVERY if job.recovers and weight not in fitted else 1)

    def layer(unit: list[Weight]) -> RankedLayer:
        return RankedLayer(
            rules=naming.rules(origins.distinct(call for weight in unit for call in weight.calls))
            if unit in free
            else [],
            weights=sum(weight.value.numel() for weight in unit),
            noise={bits: sum(noise(x, bits) for x in unit) for bits in widths[unit[0]]},
            bytes={bits: sum(_bytes(x, options[x][bits], bits, work) for x in unit) for bits in widths[unit[0]]},
        )

    def simulated(counts: list[int]) -> Iterable[float]:
        choices = (operands.removable({call for step in ordered[:count] for call in step.calls}) for count in counts)
        return ranking.simulate(exact, choices, work.samples, split.some(_SIMULATED_SAMPLES))

    ordered = widening.order(list(operands.with_noises(noises.of_readings)), operands.work)
    steps = widening.corrected(ordered, simulated)
    settled = [[weight] for weight in weights if len(options[weight]) == 1]
    return RankingFacts(
        layers=list(map(layer, free + settled)),
        widenings=[Widening(rules=naming.rules(x.calls), noise=x.noise, tensors=x.tensors) for x in steps],
        other_noise=max(sum(noises.of_readings.values()) - sum(x.noise for x in ordered), 0),
    )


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


class _Naming:
    """A module's name reads better, but picks a call only if it is the module's only one."""

    def __init__(self, work: Preparation) -> None:
        modules = [origin.module for origin in origins.distinct(graphs.calls(work.float_graph()))]
        enclosing = Counter(".".join(x.split(".")[:depth]) for x in modules for depth in range(1, x.count(".") + 2))
        self._leaves = {name for name in modules if name and enclosing[name] == 1 and glob.escape(name) == name}

    def rules(self, calls: Iterable[Origin]) -> list[Rule]:
        return [Rule(module=x.module) if x.module in self._leaves else Rule(call=x.node) for x in calls]
