"""Runs the command streams of a .pte from any source."""

from pathlib import Path

from qpipe.facts.program import ProgramFacts
from qpipe.jobs import Streams
from qpipe.worker.pte import contents, support
from qpipe.worker.pte.file import Pte


def run(job: Streams, out: Path) -> ProgramFacts:
    pte = Pte(job.pte.read_bytes())
    checks = [support.for_delegate(x.id).check_stream(x) for x in pte.payloads(job.graphs)]
    return contents.describe(pte).knowing(stream=checks)
