"""Reads a .pte from any source."""

from pathlib import Path

from executorch.runtime import Runtime

from qpipe.errors import UsageError
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import Read
from qpipe.worker.process import failure
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte


def run(job: Read, out: Path) -> ProgramFacts:
    data = job.pte.read_bytes()
    try:
        # The Python reader follows any offset that it finds, so the runtime's verifier goes first.
        Runtime.get().load_program(data)
        facts = contents.describe(Pte(data))
    except Exception as error:
        raise UsageError(f"{job.pte.name} is a damaged ExecuTorch program ({failure.summary(error)[:120]})") from None
    if not facts.methods:
        raise UsageError(f"{job.pte.name} has no method that computes anything")
    return facts
