"""Run the quantized graph, compare it with the float one, and keep its outputs for the program to be held to."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.utils import _pytree as pytree

from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, MeasureFacts, OutputError, Part
from qpipe.jobs import Measure
from qpipe.worker.analysis import accuracy, choices, rounding, scoring, ties
from qpipe.worker.analysis.saturation import Saturation
from qpipe.worker.frontend.data import labels
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, origins, qdq, sizes
from qpipe.worker.quantize import dynamic, pixels
from qpipe.worker.steps.baseline import OUTPUTS, SCORES

_FINE_DB = 30
_BLAMING_SAMPLES = 24


def run(job: Measure, out: Path) -> MeasureFacts:
    samples = Series(job.samples.folder / "inputs")
    module = graphs.unlift(graphs.load(job.export))
    quantized = pixels.quantized_model(job.quantize)
    floats, baseline = Series(job.baseline.folder / OUTPUTS), job.baseline.facts(BaselineFacts).score
    saturation = Saturation(quantized)
    results = Series.write(out / "quantized", saturation.run(samples))
    ties.record(quantized, rounding.record(quantized, samples, out), samples, out)

    sqnr, behind = scoring.sqnr_per_output(floats, results), _sqnr_of_scores(job, quantized, samples)
    declared = job.export.facts(ExportFacts).outputs
    ports = zip(declared, graphs.outputs(module), strict=True)
    outputs = [
        OutputError(name=port.label, sqnr_db=behind.get(index, sqnr[index]), is_choice=True)
        if choices.is_choice(node)
        else OutputError(name=port.label, sqnr_db=sqnr[index], parts=list(_parts(module, index, floats, results)))
        for index, (port, node) in enumerate(ports)
    ]
    return MeasureFacts(
        samples=len(samples),
        held_out=job.held_out,
        outputs=outputs,
        clipping=saturation.clipping(),
        input_overshoot=saturation.input_overshoot,
        metric=baseline.metric if baseline else None,
        float_score=baseline.value if baseline else None,
        quantized_score=accuracy.score(*labels.scored(job.samples.folder, results, declared), job.metric),
        weights_share=_weights_share(module, quantized, samples)
        if min(x.sqnr_db for x in outputs) < _FINE_DB
        else None,
    )


def _weights_share(module: GraphModule, quantized: GraphModule, samples: Series) -> float:
    unrounded = eager.fork(quantized)
    for node in eager.activation_quantizers(unrounded):
        for user in filter(qdq.is_dequantize, list(node.users)):
            user.replace_all_uses_with(graphs.source(node))
    for node in dynamic.roundings(unrounded):
        node.replace_all_uses_with(graphs.source(node))
    unrounded.recompile()
    floats, *others = (
        list(eager.run(choices.with_scores(x), samples.first(_BLAMING_SAMPLES))) for x in (module, quantized, unrounded)
    )
    whole, of_weights = min(zip(*(scoring.sqnr_per_output(floats, results) for results in others), strict=True))
    return round(min(10 ** ((whole - of_weights) / 10), 1), 2)


def _sqnr_of_scores(job: Measure, quantized: GraphModule, samples: Series) -> dict[int, float]:
    """By output, where the two graphs make a choice from the same scores."""
    if not (job.baseline.folder / SCORES).exists():
        return {}
    floats = Series(job.baseline.folder / SCORES)
    results = list(eager.run(choices.with_scores(quantized), samples.first(len(floats))))
    sqnr = scoring.sqnr_per_output(floats, results)
    return {at: db for at, db in enumerate(sqnr) if floats[0][at].shape == results[0][at].shape}


def _parts(module: GraphModule, output: int, floats: Series, results: Series) -> Iterator[Part]:
    """A small part of a concatenation can be lost to a large one's scale while the whole looks fine."""
    if not all(sizes.is_fixed(graphs.value(node)) for node in graphs.inputs(module)):
        return
    sources: list[Node] = []
    owner = _owners(graphs.outputs(module)[output], sources, graphs.constants(module), {})
    masks = {node: mask for number, node in enumerate(sources, 1) if (mask := owner == number).any()}
    if len(masks) < 2:
        return
    meters = {node: scoring.Sqnr() for node in masks}
    for expected, actual in zip(floats, results, strict=True):
        for node, mask in masks.items():
            meters[node].add(expected[output][mask], actual[output][mask])
    for node, mask in masks.items():
        spans = [(int(indices.min()), int(indices.max()) + 1) for indices in mask.nonzero().T]
        slices = (
            ":" if span == (0, size) else "{}:{}".format(*span) for span, size in zip(spans, mask.shape, strict=True)
        )
        if meters[node].signal:
            yield Part(where=f"[{', '.join(slices)}]", origin=origins.of(node), sqnr_db=meters[node].db)


def _owners(node: Node, sources: list[Node], fixed: set[Node], known: dict[Node, Any]) -> Any:
    """For each element, the number of the computed tensor that it is a copy of. The moves themselves work it out."""
    if node not in known:
        only_floats = all(map(graphs.is_float, node.all_input_nodes))
        if graphs.moves_data(node) and only_floats and not graphs.mutates(node) and node not in fixed:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: _owners(x, sources, fixed, known))
            target: Any = node.target
            known[node] = target(*args, **kwargs)
        else:
            sources.append(node)
            number = math.nan if node in fixed else len(sources)
            known[node] = pytree.tree_map_only(Tensor, lambda x: torch.full(x.shape, float(number)), graphs.value(node))
    return known[node]
