"""Ties the bytes that ship to what was evaluated: each VGF blob to its TOSA graph, and a GPU's outputs to a rerun."""

from pathlib import Path

from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import ConfirmFacts, RunFacts
from qpipe.jobs import Confirm
from qpipe.worker.analysis import scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution
from qpipe.worker.steps.evaluate import SHIPPED


def run(job: Confirm, out: Path) -> ConfirmFacts:
    program, ports = execution.program_of(job), job.lower.facts(LowerFacts)
    failure = program.unproven()
    if failure or job.evaluate.facts(RunFacts).failure or not job.native:  # only a GPU's driver might vary
        return ConfirmFacts(failure=failure)
    try:
        raw = execution.outputs(program, Series(job.samples.folder / "inputs"), ports)
        results = (interface.decode(outputs, ports.outputs) for outputs in raw)
        same = min(scoring.rewrite_sqnr(Series(job.evaluate.folder / SHIPPED), results)) == scoring.EXACT_DB
    except Failed as error:
        return ConfirmFacts(failure=str(error))
    return ConfirmFacts(failure=None if same else "two runs on the same inputs gave different outputs")
