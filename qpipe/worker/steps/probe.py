"""Works out what each partition has to give, before it is compiled."""

from pathlib import Path

from qpipe.facts.numerics import Written
from qpipe.jobs import PROGRAM, Probe
from qpipe.worker.pte import support
from qpipe.worker.pte.file import Pte


def run(job: Probe, out: Path) -> Written:
    for id in {delegate.id for delegate in Pte((job.lower.folder / PROGRAM).read_bytes()).delegates}:
        support.for_delegate(id).probe(job, out)
    return Written()
