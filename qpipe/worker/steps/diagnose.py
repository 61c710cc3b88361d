"""Finds the layers that lose most in a build that is not accurate enough, and why they do."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.diagnosis import Loss, LossFacts
from qpipe.facts.numerics import MeasureFacts
from qpipe.jobs import Diagnose
from qpipe.worker.analysis import causes, scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import graphs, origins, sizes
from qpipe.worker.steps.baseline import OUTPUTS
from qpipe.worker.steps.experimenting import SimulatedGraph
from qpipe.worker.steps.preparation import Preparation

_ELEMENTS, _ELEMENTS_PER_CALL = 12_000_000, 5_000
"""An experiment may compute so many elements, and the overhead of a call is worth so many."""
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_STEPS = 2, 16, 128
_MOST_OUTPUTS = 3
_NEGLIGIBLE = 0.005


@torch.no_grad()
def run(job: Diagnose, out: Path) -> LossFacts:
    work, series = Preparation(job), Series(job.samples.folder / "inputs")
    graph, measured = SimulatedGraph.of(job, work), job.measure.facts(MeasureFacts).outputs
    poorest = sorted(range(len(measured)), key=lambda at: measured[at].judged_db)[:_MOST_OUTPUTS]
    if graph.rounded.state:  # a later sample needs all earlier ones
        samples = series.select(range(min(len(series), _affordable(graph.module, _MOST_STEPS))))
    else:
        samples = series.select(_telling_rows(job, poorest[0], _affordable(graph.module, _MOST_SAMPLES)))
    experiments, found = graph.experiments(samples), []
    for suspect, shares in experiments.worst({0, *poorest}).items():
        if max(shares) < _NEGLIGIBLE:
            continue
        if suspect.rounding:
            what, encoding = _described(suspect.maker, work), graph.encodings[graphs.source(suspect.node)]
            cause, why = causes.of_result(suspect, experiments, encoding, work.samples)
        else:
            what, (cause, why) = f"the weights of {_operator(suspect.maker)}", causes.of_constants(suspect, experiments)
        origin = None if suspect.maker.op == "placeholder" else origins.nearest(suspect.maker)
        found.append(Loss(origin=origin, what=what, cause=cause, why=why, shares=[round(x, 3) for x in shares]))
    return LossFacts(losses=found)


def _affordable(module: GraphModule, most: int) -> int:
    """Counts the samples that an experiment has time for. It goes by sizes, so that every machine gives one answer."""
    results = (graphs.value(node) for node in graphs.calls(module))
    work = sum(_ELEMENTS_PER_CALL + math.prod(sizes.greatest(x)) for x in results if isinstance(x, Tensor))
    return min(max(_ELEMENTS // max(work, 1), _FEWEST_SAMPLES), most)


def _telling_rows(job: Diagnose, output: int, count: int) -> list[int]:
    """Picks samples in proportion to their errors, since the failure may lie in a few."""
    sides = (
        Series(x).select(places=[output]) for x in (job.baseline.folder / OUTPUTS, job.measure.folder / "quantized")
    )
    meters = []
    for (expected,), (actual,) in zip(*sides, strict=True):
        meters.append(meter := scoring.Sqnr())
        meter.add(expected, actual)
    noises = torch.tensor([x.noise for x in meters], dtype=torch.float64).clamp(1e-30, 1e30)
    noises, order = noises.sort(descending=True, stable=True)
    marks = (torch.arange(count) + 0.5) / count * noises.sum()
    drawn = order[torch.searchsorted(noises.cumsum(0), marks)].tolist()
    return sorted(list(dict.fromkeys([*drawn, *order.tolist()]))[:count])


def _operator(node: Node) -> str:
    return origin.op if (origin := origins.of(node)) else origins.op_name(node)


def _described(node: Node, work: Preparation) -> str:
    """Names a tensor as the model has it. A lowering makes several calls of one, and only the last gives its result."""
    if node.op == "placeholder":
        return f'input "{work.model.inputs[node.graph.find_nodes(op="placeholder").index(node)].label}"'
    if node.op == "get_attr":
        return "the state"
    origin = origins.of(node)
    readers = (reader for place in node.users for reader in place.users)
    if origin and origins.op_name(node) != origin.op and any(origins.of(x) == origin for x in readers):
        return f"the {origins.op_name(node)} inside {origin.op}"
    return f"the result of {_operator(node)}"
