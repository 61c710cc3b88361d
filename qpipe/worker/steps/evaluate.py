"""Runs the serialized program on every sample, and compares it with the graphs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from qpipe.facts import FORWARD, Port
from qpipe.facts.model import ExportFacts, LowerFacts
from qpipe.facts.numerics import BaselineFacts, Deviation, LostClass, MeasureFacts, RunFacts, ShippedOutput
from qpipe.jobs import Evaluate, Runner, Validate
from qpipe.worker.analysis import accuracy, classes, growth, rounding, scoring, ties
from qpipe.worker.analysis.detections import DetectionJudge
from qpipe.worker.frontend.data import labels, script
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution
from qpipe.worker.steps.baseline import OUTPUTS

SHIPPED = "shipped"


def run(job: Evaluate, out: Path) -> RunFacts:
    program, lowered = execution.program_of(job), job.lower.facts(LowerFacts)
    samples = Series(job.samples.folder / "inputs")
    try:
        raw = execution.outputs(program, samples, lowered)
        compared = compare(job, raw, lowered.outputs, range(len(samples)), out)
    except Failed as failure:
        return RunFacts(engines=program.engines, failure=str(failure))
    floats, shipped = Series(job.baseline.folder / OUTPUTS), Series(out / SHIPPED)
    real = [index for index, output in enumerate(compared["outputs"]) if not output.is_choice]
    if job.export.facts(ExportFacts).has_state and real:
        compared["growth"] = growth.stretches(samples, floats.select(places=real), shipped.select(places=real))
    by_top1 = [*([] if job.metric else [FORWARD]), *labels.further(job.samples.folder)]
    return RunFacts(
        engines=program.engines,
        further_scores=accuracy.further_scores(job.samples.folder, shipped, lowered.outputs),
        lost_classes={name: _lost_classes(job, name, floats, shipped, lowered.outputs) for name in by_top1},
        unrepeated=[
            x for x, *rows in script.repeats(lowered) if _repeats(floats, *rows) and not _repeats(shipped, *rows)
        ],
        **compared,
    )


def _lost_classes(job: Evaluate, method: str, floats: Series, shipped: Series, ports: list[Port]) -> list[LostClass]:
    (in_float, known), (scored, _) = (labels.scored(job.samples.folder, x, ports, method) for x in (floats, shipped))
    return classes.by_labels(in_float, scored, known)


def _repeats(results: Series, before: range, after: range) -> bool:
    return min(scoring.rewrite_sqnr(results.select(before), results.select(after))) == scoring.EXACT_DB


def _codes_off(step: float, expected: Series, shipped: Series, output: int) -> int:
    pairs = zip(expected.select(places=[output]), shipped.select(places=[output]), strict=True)
    return round(max(float((wanted - got).abs().max()) for (wanted,), (got,) in pairs) / step)


def compare(
    job: Evaluate | Runner | Validate, raw: Iterable[list[Tensor]], ports: list[Port], rows: Sequence[int], out: Path
) -> dict[str, Any]:
    """Compares raw outputs with both graphs', on the samples numbered in `rows`. `ports` may be only the first few."""
    measured, places = job.measure.folder, range(len(ports))
    floats = Series(job.baseline.folder / OUTPUTS).select(rows, places)
    quantized = Series(measured / "quantized").select(rows, places)

    def decoded(results: list[Tensor], expected: Sequence[Tensor]) -> list[Tensor]:
        if [result.numel() for result in results] != [x.numel() for x in expected]:
            got, wanted = ([list(x.shape) for x in side] for side in (results, expected))
            raise Failed(f"its outputs are {got}, and the model's are {wanted}")
        return [x.reshape(like.shape) for x, like in zip(interface.decode(results, ports), expected, strict=True)]

    shipped = Series.write(out / SHIPPED, map(decoded, raw, floats))
    against_float, against_quantized = (scoring.sqnr_per_output(graph, shipped) for graph in (floats, quantized))
    outputs, facts, steps = [], job.measure.facts(MeasureFacts), job.baseline.facts(BaselineFacts).runtime_steps
    tables = [table for table in facts.tables if max(table.places) < len(ports)]
    judges = {table.outputs[0]: DetectionJudge(table, Series(job.baseline.folder / OUTPUTS)) for table in tables}
    for index, output in enumerate(facts.outputs[: len(ports)]):
        if any(index in table.places for table in facts.tables):
            worst, allowance = Deviation(where="anywhere", steps=0, rounding=0), 0.0
        else:
            worst_deviation = ties.worst_deviation if output.is_choice else rounding.worst_deviation
            worst, allowance = worst_deviation(measured, shipped, index, rows)
        step = steps[index] if steps else None
        outputs.append(
            ShippedOutput(
                name=output.name,
                float_sqnr_db=against_float[index],
                quantized_sqnr_db=against_quantized[index],
                worst=worst,
                allowance=allowance,
                is_choice=output.is_choice,
                detections=judges[index].of_program(measured, shipped, rows) if index in judges else None,
                agreement=None if output.agreement is None else classes.agreement(floats, shipped, index),
                codes_off=_codes_off(step, floats, shipped, index) if step else None,
            )
        )
    (in_float, _), scored = (labels.scored(job.samples.folder, x, ports, rows=rows) for x in (floats, shipped))
    agreement = None if job.metric else classes.agreement_by_labels(in_float, *scored)
    return {
        "samples": len(shipped),
        "outputs": outputs,
        "score": accuracy.score(*scored, job.metric),
        "agreement": agreement,
    }
