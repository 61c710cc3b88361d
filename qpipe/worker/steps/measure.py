"""Runs the quantized graph, compares it with the float one, and keeps its outputs as the program's reference."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.fx import GraphModule, Node

from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, MeasureFacts, OutputError
from qpipe.jobs import Measure
from qpipe.worker.analysis import accuracy, batches, choices, classes, rounding, scoring, ties
from qpipe.worker.analysis.detections import DetectionJudge
from qpipe.worker.analysis.errors import Errors
from qpipe.worker.analysis.output_sources import Sources
from qpipe.worker.analysis.saturation import SaturationMeter
from qpipe.worker.frontend.data import labels
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, qdq
from qpipe.worker.quantize import dynamic, pixels
from qpipe.worker.steps.baseline import OUTPUTS, SCORES

_FINE_DB = 30
_Pair = tuple[Series, Series]
"""A pair has the float graph's outputs, and the quantized graph's."""


def run(job: Measure, out: Path) -> MeasureFacts:
    samples = Series(job.samples.folder / "inputs")
    module = graphs.unlift(graphs.load(job.export))
    quantized = pixels.quantized_model(job.quantize)
    floats, baseline = Series(job.baseline.folder / OUTPUTS), job.baseline.facts(BaselineFacts).score
    saturation = SaturationMeter(quantized)
    results = Series.write(out / "quantized", saturation.run(samples))
    model, variants = job.export.facts(ExportFacts), rounding.record(quantized, samples, out)
    declared, in_tables = model.outputs, {at for table in model.detections for at in table.places}
    ties.record(quantized, variants, samples, out, but=in_tables)
    detected = {}
    for table in model.detections:
        (judge := DetectionJudge(table, floats)).record(quantized, variants, samples, out)
        detected[table.outputs[0]] = judge.of_quantizing(module, quantized, samples, results)
    with _scores(job, quantized, samples, results) as real:
        outputs = []
        for at, (node, sources) in enumerate(zip(graphs.outputs(module), Sources.of_outputs(module), strict=True)):
            if at in in_tables:
                error = _of_scores(at, declared[at].label, sources, real)
                outputs.append(
                    error.model_copy(update={"detections": detected[at]} if at in detected else {"parts": []})
                )
                continue
            if choices.is_choice(node):
                error = _of_choice(at, declared[at].label, sources, (floats, results), real, out)
            else:
                error = _of_values(at, declared[at].label, sources, (floats, results), quantized, samples)
            is_class = choices.is_index(node) if error.is_choice else not sources.parts
            agreement = (
                classes.agreement(floats, results, at) if is_class and classes.can_be_classes(floats, at) else None
            )
            outputs.append(error.model_copy(update={"agreement": agreement}))
        is_fine = min(output.judged_db for output in outputs) >= _FINE_DB
        weights_share = None if is_fine else _weights_share(quantized, samples, *real)
    scored, known = labels.scored(job.samples.folder, results, declared)
    in_float, _ = labels.scored(job.samples.folder, floats, declared)
    return MeasureFacts(
        agreement=None if job.metric else classes.agreement_by_labels(in_float, scored, known),
        samples=len(samples),
        held_out=job.held_out,
        outputs=outputs,
        clipping=saturation.clipping(),
        input_overshoot=saturation.input_overshoot,
        metric=baseline.metric if baseline else None,
        float_score=baseline.value if baseline else None,
        quantized_score=accuracy.score(scored, known, job.metric),
        weights_share=weights_share,
        tables=model.detections,
        lost_classes=[] if job.metric else classes.by_labels(in_float, scored, known),
    )


@contextmanager
def _scores(job: Measure, quantized: GraphModule, samples: Series, results: Series) -> Iterator[_Pair]:
    """Gives the outputs of both graphs, with each choice replaced by the scores that it is made from."""
    if not (job.baseline.folder / SCORES).exists():
        yield Series(job.baseline.folder / OUTPUTS), results
        return
    with batches.spooled(eager.run(choices.with_scores(quantized), samples)) as scores:
        yield Series(job.baseline.folder / SCORES), scores


def _of_values(
    at: int, name: str, sources: Sources, given: _Pair, quantized: GraphModule, samples: Series
) -> OutputError:
    def unrounded() -> Errors:
        with batches.spooled(eager.run(_without_last_rounding(quantized, at), samples)) as results:
            return Errors.between(given[0], results, at, sources)

    errors = Errors.between(*given, at, sources)
    columns = filter(None, (errors.worst_column(), errors.lost_to_the_scale(unrounded)))
    worst = min(columns, key=lambda column: column.sqnr_db, default=None)
    return errors.summary(name).model_copy(update={"column": worst, "lost_classes": classes.of_scores(*given, at)})


def _of_choice(at: int, name: str, sources: Sources, given: _Pair, real: _Pair, out: Path) -> OutputError:
    are_the_same_scores = len({side.select(places=[at])[0][0].shape for side in real}) == 1
    lost = classes.of_choice(given[0], ties.bounds(out, at), at)
    return _of_scores(at, name, sources, real if are_the_same_scores else given).model_copy(
        update={"lost_classes": lost}
    )


def _of_scores(at: int, name: str, sources: Sources, scores: _Pair) -> OutputError:
    errors = Errors.between(*scores, at, sources)
    return OutputError(
        name=name, sqnr_db=errors.sqnr_db, variation_db=errors.variation_db, parts=errors.parts(), is_choice=True
    )


def _without_last_rounding(quantized: GraphModule, output: int) -> GraphModule:
    """Removes the output's own rounding, and that of the constant offsets and the moves on the way to it."""
    module = eager.fork(quantized)
    fixed = graphs.constants(module)

    def passed_on(node: Node) -> list[Node]:
        inputs = [x for x in node.all_input_nodes if x not in fixed]
        is_offset = graphs.is_call(node, "add", "sub") and len(inputs) == 1
        return inputs if is_offset or qdq.is_conversion(node) or graphs.moves_data(node) else []

    last = graphs.reachable(graphs.outputs(module)[output], passed_on)
    return _bypassing(module, filter(qdq.is_quantize, last))


def _bypassing(module: GraphModule, quantizers: Iterable[Node]) -> GraphModule:
    for node in quantizers:
        for user in filter(qdq.is_dequantize, list(node.users)):
            user.replace_all_uses_with(graphs.source(node))
    module.recompile()
    return module


def _weights_share(quantized: GraphModule, samples: Series, floats: Series, results: Series) -> float:
    unrounded = eager.fork(quantized)
    for node in dynamic.roundings(unrounded):
        node.replace_all_uses_with(graphs.source(node))
    _bypassing(unrounded, eager.activation_quantizers(unrounded))
    runs = results, eager.run(choices.with_scores(unrounded), samples)
    whole, of_weights = min(zip(*(scoring.sqnr_per_output(floats, run) for run in runs), strict=True))
    return round(min(10 ** ((whole - of_weights) / 10), 1), 2)
