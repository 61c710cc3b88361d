"""Compiles each delegate's TOSA graph, writes the bytes that ship, and reads the facts back from those bytes."""

from pathlib import Path

from qpipe.facts import Origin
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts
from qpipe.fixes import Context
from qpipe.jobs import DELEGATES, PROGRAM, Serialize
from qpipe.worker import backends
from qpipe.worker.backends.base import Compiled, Partition
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.passes.program import EditableProgram
from qpipe.worker.pte import arena, contents, release
from qpipe.worker.pte.file import Pte


def run(job: Serialize, out: Path) -> ProgramFacts:
    backend = backends.for_profile(job.profile)
    passes = PassManager(loading.load(job.fixes), Context(job.profile.traits, target=job.profile.capabilities))
    pte, compiled = Pte((job.lower.folder / PROGRAM).read_bytes()), list[Compiled]()
    if any(delegate.id == backend.delegate for delegate in pte.delegates):
        (folder := out / DELEGATES).mkdir()
        options, origins = backend.compile_options(job.compiler, folder), _origins(pte, job.lower.facts(LowerFacts))
        for index, payload in enumerate(pte.payloads()):
            if payload.id != backend.delegate:  # a standalone program's C is generated from this one
                compiled.append(Compiled(payload.blob))
                continue
            partition = Partition(
                graph=payload.blob,
                options=payload.options | options,
                folder=folder,
                expected=job.probe.folder / f"{index}.npz" if job.probe else None,
                passes=passes,
                origins=origins.get(index, {}),
            )
            compiled.append(backend.compile_partition(partition))
            (folder / f"{index}.tosa").write_bytes(compiled[-1].graph or partition.graph)
        pte = Pte(pte.with_payloads([result.blob for result in compiled], options))
    passes.run("program", program := EditableProgram(pte, segments=backend.segments))
    if overlay := job.overlay and bool(compiled):
        for method in program.facts.methods:
            arena.overlay(program.plan(method.name), method)
        program.tidy()
    release.require(program.facts, job.lower.facts(LowerFacts), job.profile.capabilities)
    (out / PROGRAM).write_bytes(program.pte.data)
    return program.facts.model_copy(update={"overlay": overlay, "repairs": passes.repairs}).knowing(
        estimate=[result.estimate for result in compiled],
        stream=[result.stream for result in compiled],
        transposes=[result.transposes for result in compiled],
    )


def _origins(pte: Pte, lowered: LowerFacts) -> dict[int, dict[str, Origin]]:
    """Gives for each delegate the origins of its tensors, by their names."""
    program, found = contents.describe(pte), {}
    origins = {origin.node: origin for origin in lowered.origins(program.instructions())}
    for call in program.instructions():
        if call.delegate is not None and (placement := lowered.placement(call)):
            named = {tensor: origins[node] for tensor, node in placement.tensors.items() if node in origins}
            found[program.delegate_number(call)] = named
    return found
