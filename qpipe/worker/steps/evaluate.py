"""Run the serialized program on every sample, and compare it with the graphs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from qpipe.cache.keys import digest
from qpipe.facts.model import ExportFacts, LowerFacts
from qpipe.facts.numerics import MeasureFacts, RunFacts, ShippedOutput
from qpipe.jobs import Evaluate, Runner
from qpipe.worker.analysis import accuracy, growth, rounding, scoring, ties
from qpipe.worker.frontend.data import labels
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution
from qpipe.worker.steps.baseline import OUTPUTS

SHIPPED = "shipped"


def run(job: Evaluate, out: Path) -> RunFacts:
    program, ports = execution.program_of(job), job.lower.facts(LowerFacts).inputs
    samples = Series(job.samples.folder / "inputs")
    try:
        raw = execution.outputs(program, samples, ports)
        facts = RunFacts(engines=program.engines, sha256=digest(program.pte.data), **compare(job, raw, out))
    except Failed as failure:
        return RunFacts(engines=program.engines, failure=str(failure))
    if not job.export.facts(ExportFacts).has_state:
        return facts
    real = [index for index, output in enumerate(facts.outputs) if not output.is_choice]
    floats, shipped = (Series(x).select(places=real) for x in (job.baseline.folder / OUTPUTS, out / SHIPPED))
    return facts.model_copy(update={"growth": growth.stretches(samples, floats, shipped) if real else []})


def compare(job: Evaluate | Runner, raw: Iterable[list[Tensor]], out: Path) -> dict[str, Any]:
    ports, measured = job.lower.facts(LowerFacts).outputs, job.measure.folder
    floats, quantized = Series(job.baseline.folder / OUTPUTS), Series(measured / "quantized")

    def decoded(results: list[Tensor]) -> list[Tensor]:
        shapes = [list(result.shape) for result in results]
        if [result.numel() for result in results] != [x.numel() for x in floats[0]]:
            raise Failed(f"its outputs are {shapes}, and the model's are {[port.model_shape for port in ports]}")
        return [x.reshape(port.model_shape) for x, port in zip(interface.decode(results, ports), ports, strict=True)]

    shipped = Series.write(out / SHIPPED, map(decoded, raw))
    against_float, against_quantized = (
        scoring.sqnr_per_output(graph.first(len(shipped)), shipped) for graph in (floats, quantized)
    )
    outputs = []
    for index, output in enumerate(job.measure.facts(MeasureFacts).outputs):
        if output.is_choice:
            worst, allowance = ties.worst_deviation(measured, shipped, index)
        else:
            worst, allowance = rounding.worst_deviation(measured, floats, shipped, index)
        outputs.append(
            ShippedOutput(
                name=output.name,
                float_sqnr_db=against_float[index],
                quantized_sqnr_db=against_quantized[index],
                worst=worst,
                allowance=allowance,
                is_choice=output.is_choice,
            )
        )
    score = accuracy.score(*labels.scored(job.samples.folder, shipped), job.metric)
    return {"samples": len(shipped), "outputs": outputs, "score": score}
