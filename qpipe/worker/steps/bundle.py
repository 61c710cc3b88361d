"""Bundles the shipped bytes with test inputs and the outputs to expect, for ExecuTorch's own runners."""

from pathlib import Path

from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.devtools.bundled_program.core import BundledProgram
from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer

from qpipe.errors import StageError
from qpipe.facts import places
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import Written
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import BUNDLE, PROGRAM, Bundle
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution

_CASES = 3


def run(job: Bundle, out: Path) -> Written:
    lowered, samples = job.lower.facts(LowerFacts), Series(job.samples.folder / "inputs")
    suites = []
    for method in job.program.facts(ProgramFacts).methods:
        if not (own := lowered.only(method.name)).outputs:
            continue
        # A runner may start at any case, so with state only the first has a known answer.
        count = 1 if method.state or own.feeds else _CASES
        given = samples.select(places=places(lowered.inputs, method.name))
        try:
            results = list(execution.outputs(execution.program_of(job), given, own, count))
        except Failed as failure:
            raise StageError(f"the program does not run, so it cannot be bundled: {failure}") from None
        cases = [MethodTestCase(interface.encode(x, own.inputs), y) for x, y in zip(given, results, strict=False)]
        suites.append(MethodTestSuite(method.name, cases))
    bundle = BundledProgram(None, suites, pte_file_path=str(job.program.folder / PROGRAM))
    (out / BUNDLE).write_bytes(serialize_from_bundled_program_to_flatbuffer(bundle))
    return Written()
