"""Run the serialized program on every sample, and compare it with the graphs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from qpipe.cache.keys import digest
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import RunFacts, ShippedOutput
from qpipe.jobs import Evaluate, Runner
from qpipe.worker.analysis import rounding, scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution

SHIPPED = "shipped"


def run(job: Evaluate, out: Path) -> RunFacts:
    program, ports = execution.program_of(job), job.lower.facts(LowerFacts).inputs
    try:
        raw = execution.outputs(program, Series(job.samples.folder / "inputs"), ports)
        return RunFacts(engines=program.engines, sha256=digest(program.pte.data), **compare(job, raw, out))
    except Failed as failure:
        return RunFacts(engines=program.engines, failure=str(failure))


def compare(job: Evaluate | Runner, raw: Iterable[list[Tensor]], out: Path) -> dict[str, Any]:
    ports, measured = job.lower.facts(LowerFacts).outputs, job.measure.folder

    def decoded(results: list[Tensor]) -> list[Tensor]:
        shapes = [list(result.shape) for result in results]
        if [result.numel() for result in results] != [x.numel() for x in Series(measured / "float")[0]]:
            raise Failed(f"its outputs are {shapes}, and the model's are {[port.shape for port in ports]}")
        return [x.reshape(port.shape) for x, port in zip(interface.decode(results, ports), ports, strict=True)]

    shipped = Series.write(out / SHIPPED, map(decoded, raw))
    floats, quantized = (
        scoring.sqnr_per_output(Series(measured / graph).first(len(shipped)), shipped)
        for graph in ("float", "quantized")
    )
    outputs = [
        ShippedOutput(
            name=port.name,
            float_sqnr_db=floats[index],
            quantized_sqnr_db=quantized[index],
            worst=rounding.worst_deviation(measured, shipped, index),
        )
        for index, port in enumerate(ports)
    ]
    score = scoring.score(shipped, Series(job.samples.folder / "labels"), job.metric)
    return {"samples": len(shipped), "outputs": outputs, "score": score}
