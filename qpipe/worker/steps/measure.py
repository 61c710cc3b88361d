"""Run the float and the quantized graph, and keep their outputs for the program to be held to."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.utils import _pytree as pytree

from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import MeasureFacts, OutputError, Part
from qpipe.jobs import Measure
from qpipe.worker.analysis import rounding, scoring
from qpipe.worker.analysis.saturation import Saturation
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, origins


def run(job: Measure, out: Path) -> MeasureFacts:
    samples, labels = Series(job.samples.folder / "inputs"), Series(job.samples.folder / "labels")
    module = graphs.unlift(graphs.load(job.export))
    quantized = eager.with_weights_dequantized(graphs.unlift(graphs.load(job.quantize)))
    floats = Series.write(out / "float", eager.run(module, samples))
    results = Series.write(out / "quantized", eager.run(quantized, samples))
    rounding.record(quantized, samples, out)
    saturation = Saturation(quantized, samples)

    ports, sqnr = job.export.facts(ExportFacts).outputs, scoring.sqnr_per_output(floats, results)
    outputs = [
        OutputError(name=ports[index].name, sqnr_db=sqnr[index], parts=list(_parts(module, index, floats, results)))
        for index in range(len(ports))
    ]
    float_score = scoring.score(floats, labels, job.metric)
    return MeasureFacts(
        samples=len(samples),
        held_out=job.held_out,
        outputs=outputs,
        clipping=saturation.clipping(),
        input_overshoot=saturation.input_overshoot,
        metric=None if float_score is None else job.metric.name if job.metric else "top1",
        float_score=float_score,
        quantized_score=scoring.score(results, labels, job.metric),
    )


def _parts(module: GraphModule, output: int, floats: Series, results: Series) -> Iterator[Part]:
    """A small part of a concatenation can be lost to a large one's scale while the whole looks fine."""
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
