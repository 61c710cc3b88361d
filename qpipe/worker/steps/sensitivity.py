"""Measures each layer's share of the quantization error, and its saturation. It needs no program."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.facts import Origin
from qpipe.facts.numerics import Layer, SensitivityFacts
from qpipe.jobs import Sensitivity
from qpipe.worker.analysis import sensitivity
from qpipe.worker.analysis.losses import Suspect
from qpipe.worker.analysis.saturation import SaturationMeter
from qpipe.worker.analysis.sensitivity import call_ids, results_by_call
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import graphs, origins
from qpipe.worker.quantize import pixels
from qpipe.worker.steps.experimenting import SimulatedGraph
from qpipe.worker.steps.preparation import Preparation

_SAMPLES = 8
_WORST = 8
"""So many layers are examined, since some only pass on the error of another."""


@torch.no_grad()
def run(job: Sensitivity, out: Path) -> SensitivityFacts:
    work, series = Preparation(job), Series(job.samples.folder / "inputs")
    exported, quantized = graphs.unlift(graphs.load(job.export)), pixels.quantized_model(job.quantize)
    ids, results = call_ids(exported), _results(exported, quantized)
    layers = {ids[members[0]]: members for members in _layers(exported, results)}
    owners = {ids[node]: name for name, members in layers.items() for node in members}
    # The work grows with the square of the depth.
    samples = series.select(range(min(len(series), _SAMPLES if len(results) < 40 else _SAMPLES // 4)))
    is_calibrated = job.ranges and not work.model.quantized
    errors = _errors(SimulatedGraph.of(job, work), samples, owners) if is_calibrated else {}
    shares = SaturationMeter(quantized).count(series).shares()

    def described(name: str, members: list[Node]) -> Layer:
        first, last = members[0], ids[members[-1]]
        choice = work.plan.choose(first) if is_calibrated and first.op == "call_function" else None
        return Layer(
            members=[(x.op != "placeholder" and origins.of(x)) or Origin(node=ids[x], op="input") for x in members],
            inputs=list(dict.fromkeys(owners[ids[x]] for x in first.all_input_nodes if ids.get(x) in owners)),
            runs_on="input" if last.startswith("input ") else "free",
            saturation=shares.get(results[last]) if last in results else None,
            choice=choice,
            weight_bits=(work.plan.weight_bits(first) or 8) if choice else None,
            **errors.get(name, {}),
        )

    return SensitivityFacts(samples=len(samples), layers=[described(*item) for item in layers.items()])


def _errors(graph: SimulatedGraph, samples: Series, owners: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Gives the SQNRs of each layer that rounds a tensor. `owners` has the layer of each call."""
    experiments, ids, suspects = graph.experiments(samples), call_ids(graph.module), dict[str, list[Suspect]]()
    for suspect in experiments.suspects:
        if layer := owners.get(ids.get(suspect.maker, "")):
            suspects.setdefault(layer, []).append(suspect)
    last = {name: x.node for name, own in suspects.items() for x in own if x.rounding}
    accumulated = sensitivity.accumulated_db(experiments, {place: name for name, place in last.items()})
    errors = {
        x: {"accumulated_db": accumulated[x], "alone_db": sensitivity.alone_db(experiments, suspects[x])} for x in last
    }
    for name in sorted(errors, key=lambda name: errors[name]["alone_db"])[:_WORST]:
        errors[name]["weights_db"] = sensitivity.alone_db(experiments, (x for x in suspects[name] if x.constants))
    return errors


def _results(exported: GraphModule, quantized: GraphModule) -> dict[str, Node]:
    """Maps calls to the Qs of their results. A layer that has taken in its batch norm gives the norm's result."""
    ids, surviving = call_ids(exported), set(call_ids(quantized).values())
    norms = (x for x in graphs.calls(exported, "batch_norm") if x in ids and ids[x] not in surviving)
    folded = {ids.get(graphs.source(norm)): ids[norm] for norm in norms}
    return {folded.get(name, name): node for name, node in results_by_call(quantized).items()}


def _layers(exported: GraphModule, quantized: Container[str]) -> Iterator[list[Node]]:
    """Yields each layer's calls. A call with no Q joins the activation after it."""
    ids, fixed = call_ids(exported), graphs.constants(exported)
    layer_of, members = dict[Node, Node](), dict[Node, list[Node]]()
    for node in (node for node in ids if node not in fixed and (graphs.value(node) is not None)):
        source = graphs.source(node) if node.all_input_nodes else None
        follows = graphs.clamp_bounds(node) or graphs.is_call(node, "batch_norm", "getitem", "hardsigmoid")
        joins = (
            follows
            and source in layer_of
            and not ids[source].startswith("input ")
            and len(source.users) == 1
            and ids[source] not in quantized
        )
        layer_of[node] = layer_of[source] if joins and source else node
        members.setdefault(layer_of[node], []).append(node)
    yield from members.values()
