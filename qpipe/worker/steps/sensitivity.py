"""Measures each layer's share of the quantization error, and its saturation. It needs no program."""

from collections.abc import Iterator
from pathlib import Path

from torch.fx import Node

from qpipe.facts.numerics import Layer, SensitivityFacts
from qpipe.jobs import Sensitivity
from qpipe.worker.analysis.saturation import SaturationMeter
from qpipe.worker.analysis.sensitivity import Attribution, call_ids
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import graphs
from qpipe.worker.quantize import pixels

_SAMPLES = 8
_WORST = 8
"""So many layers are examined, since some only pass on the error of another."""


def run(job: Sensitivity, out: Path) -> SensitivityFacts:
    quantized = pixels.quantized_model(job.quantize)
    attribution = Attribution(graphs.unlift(graphs.load(job.export)), quantized)
    series = Series(job.samples.folder / "inputs")
    # The work grows with the square of the depth.
    samples = list(series.first(_SAMPLES if len(attribution.watched) < 40 else _SAMPLES // 4))
    errors = attribution.measure(samples)
    worst = sorted(errors, key=lambda name: errors[name].alone_db)[:_WORST]
    weights = attribution.measure(samples, worst) if worst else {}
    shares = {
        attribution.watched[node]: share
        for node, share in SaturationMeter(quantized).count(series).shares().items()
        if node in attribution.watched
    }

    layers = []
    for members, inputs in _layers(attribution):
        last = members[-1]
        layers.append(
            Layer(
                members=list(map(attribution.origin, members)),
                inputs=inputs,
                runs_on="input" if last.startswith("input ") else "free",
                accumulated_db=errors[last].accumulated.db if last in errors else None,
                alone_db=errors[last].alone_db if last in errors else None,
                weights_db=weights[last].alone_db if last in weights else None,
                saturation=shares.get(last),
            )
        )
    return SensitivityFacts(samples=len(samples), layers=layers)


def _layers(attribution: Attribution) -> Iterator[tuple[list[str], list[str]]]:
    """Yields each layer's calls, and the layers that feed it. A call with no Q joins the activation after it."""
    ids, fixed = call_ids(attribution.exported), graphs.constants(attribution.exported)
    quantized, layer_of = set(attribution.watched.values()), dict[Node, Node]()
    members: dict[Node, list[Node]] = {}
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
    for first, nodes in members.items():
        inputs = dict.fromkeys(ids[layer_of[x]] for x in first.all_input_nodes if x in layer_of)
        yield [ids[node] for node in nodes], list(inputs)
