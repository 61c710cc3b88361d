"""Run the quantized graph, compare it with the float one, and keep its outputs for the program to be held to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.fx import GraphModule

from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, MeasureFacts, OutputError
from qpipe.jobs import Measure
from qpipe.worker.analysis import accuracy, batches, choices, classes, rounding, scoring, ties
from qpipe.worker.analysis.errors import Errors
from qpipe.worker.analysis.saturation import Saturation
from qpipe.worker.analysis.sources import Sources
from qpipe.worker.frontend.data import labels
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, qdq
from qpipe.worker.quantize import dynamic, pixels
from qpipe.worker.steps.baseline import OUTPUTS, SCORES

_FINE_DB = 30
_Pair = tuple[Series, Series]
"""The float graph's outputs, and the quantized graph's."""


def run(job: Measure, out: Path) -> MeasureFacts:
    samples = Series(job.samples.folder / "inputs")
    module = graphs.unlift(graphs.load(job.export))
    quantized = pixels.quantized_model(job.quantize)
    floats, baseline = Series(job.baseline.folder / OUTPUTS), job.baseline.facts(BaselineFacts).score
    saturation = Saturation(quantized)
    results = Series.write(out / "quantized", saturation.run(samples))
    ties.record(quantized, rounding.record(quantized, samples, out), samples, out)

    declared = job.export.facts(ExportFacts).outputs
    with _scores(job, quantized, samples, results) as real:
        outputs = list(_errors(job, module, (floats, results), real, out))
        is_fine = min(output.judged_db for output in outputs) >= _FINE_DB
        weights_share = None if is_fine else _weights_share(quantized, samples, *real)
    scored, known = labels.scored(job.samples.folder, results, declared)
    in_float, _ = labels.scored(job.samples.folder, floats, declared)
    return MeasureFacts(
        samples=len(samples),
        held_out=job.held_out,
        outputs=outputs,
        clipping=saturation.clipping(),
        input_overshoot=saturation.input_overshoot,
        metric=baseline.metric if baseline else None,
        float_score=baseline.value if baseline else None,
        quantized_score=accuracy.score(scored, known, job.metric),
        weights_share=weights_share,
        lost_classes=[] if job.metric else classes.by_labels(in_float, scored, known),
    )


@contextmanager
def _scores(job: Measure, quantized: GraphModule, samples: Series, results: Series) -> Iterator[_Pair]:
    """The outputs of both graphs, with each choice replaced by the scores that it is made from."""
    if not (job.baseline.folder / SCORES).exists():
        yield Series(job.baseline.folder / OUTPUTS), results
        return
    with batches.spooled(eager.run(choices.with_scores(quantized), samples)) as scores:
        yield Series(job.baseline.folder / SCORES), scores


def _errors(job: Measure, module: GraphModule, given: _Pair, real: _Pair, out: Path) -> Iterator[OutputError]:
    floats, results = given
    ports = job.export.facts(ExportFacts).outputs
    for at, (port, node, sources) in enumerate(
        zip(ports, graphs.outputs(module), Sources.of_outputs(module), strict=True)
    ):
        if not choices.is_choice(node):
            error = Errors.between(floats, results, at, sources).summary(port.label)
            yield error.model_copy(update={"lost_classes": classes.of_scores(floats, results, at)})
            continue
        are_the_same_scores = len({side.select(places=[at])[0][0].shape for side in real}) == 1
        errors = Errors.between(*(real if are_the_same_scores else given), at, sources)
        yield OutputError(
            name=port.label,
            sqnr_db=errors.sqnr_db,
            variation_db=errors.variation_db,
            is_choice=True,
            lost_classes=classes.of_choice(floats, ties.bounds(out, at), at),
        )


def _weights_share(quantized: GraphModule, samples: Series, floats: Series, results: Series) -> float:
    unrounded = eager.fork(quantized)
    for node in eager.activation_quantizers(unrounded):
        for user in filter(qdq.is_dequantize, list(node.users)):
            user.replace_all_uses_with(graphs.source(node))
    for node in dynamic.roundings(unrounded):
        node.replace_all_uses_with(graphs.source(node))
    unrounded.recompile()
    runs = results, eager.run(choices.with_scores(unrounded), samples)
    whole, of_weights = min(zip(*(scoring.sqnr_per_output(floats, run) for run in runs), strict=True))
    return round(min(10 ** ((whole - of_weights) / 10), 1), 2)
