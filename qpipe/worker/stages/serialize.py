"""Compile each delegate's TOSA graph, write the bytes that ship, and read the facts back from those bytes."""

from pathlib import Path

from qpipe.facts.program import Estimate, ProgramFacts
from qpipe.jobs import DELEGATES, PROGRAM, Serialize
from qpipe.worker import backends
from qpipe.worker.pte import reader
from qpipe.worker.pte.file import Pte


def run(job: Serialize, out: Path) -> ProgramFacts:
    backend = backends.for_profile(job.profile)
    pte = Pte((job.lower.folder / PROGRAM).read_bytes())
    estimates: dict[int, Estimate] = {}
    data = pte.data
    if any(delegate.id == backend.delegate for delegate in pte.delegates):
        (out / DELEGATES).mkdir()
        options, blobs = backend.compile_options(job.vela, out / DELEGATES), []
        for index, delegate in enumerate(pte.delegates):
            (out / DELEGATES / f"{index}.tosa").write_bytes(graph := pte.payload(delegate))
            compiled = backend.compile(graph, pte.options(delegate) | options, out / DELEGATES)
            blobs.append(compiled.blob)
            if compiled.estimate:
                estimates[index] = compiled.estimate
        data = pte.with_payloads(blobs, options)
    (out / PROGRAM).write_bytes(data)
    return reader.describe(Pte(data), estimates)
