"""Compile each delegate's TOSA graph, write the bytes that ship, and read the facts back from those bytes."""

from pathlib import Path

from qpipe.facts import Origin
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import DELEGATES, PROGRAM, Serialize
from qpipe.worker import backends
from qpipe.worker.backends.base import Compiled, Partition
from qpipe.worker.passes import loading
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte


def run(job: Serialize, out: Path) -> ProgramFacts:
    backend = backends.for_profile(job.profile)
    pte = Pte((job.lower.folder / PROGRAM).read_bytes())
    compiled: list[Compiled] = []
    data = pte.data
    if any(delegate.id == backend.delegate for delegate in pte.delegates):
        (folder := out / DELEGATES).mkdir()
        options, origins = backend.compile_options(job.vela, folder), _origins(pte, job.lower.facts(LowerFacts))
        for index, delegate in enumerate(pte.delegates):
            partition = Partition(
                graph=pte.payload(delegate),
                options=pte.options(delegate) | options,
                folder=folder,
                expected=job.probe.folder / f"{index}.npz" if job.probe else None,
                fixes=[step.fix for step in loading.load(job.fixes)],
                origins=origins.get(index, {}),
            )
            compiled.append(backend.compile_partition(partition))
            (folder / f"{index}.tosa").write_bytes(compiled[-1].graph or partition.graph)
        data = pte.with_payloads([result.blob for result in compiled], options)
    (out / PROGRAM).write_bytes(data)
    return contents.describe(
        Pte(data),
        {index: result.estimate for index, result in enumerate(compiled) if result.estimate},
        {index: result.stream for index, result in enumerate(compiled) if result.stream},
    )


def _origins(pte: Pte, lowered: LowerFacts) -> dict[int, dict[str, Origin]]:
    """For each delegate, by the name of a tensor."""
    origins = {origin.node: origin for placement in lowered.placements.values() for origin in placement.origins}
    return {
        step.delegate: {tensor: origins[node] for tensor, node in placement.tensors.items() if node in origins}
        for step in contents.describe(pte).main.instructions
        if step.delegate is not None and (placement := lowered.placements.get(step.index))
    }
