"""Compile each delegate's TOSA graph, write the bytes that ship, and read the facts back from those bytes."""

from pathlib import Path
from typing import Any

from qpipe.facts import Origin, Repair
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import DELEGATES, PROGRAM, Serialize
from qpipe.worker import backends
from qpipe.worker.backends.base import Compiled, Partition
from qpipe.worker.passes import loading
from qpipe.worker.pte import contents
from qpipe.worker.pte.edits import Edit, Overlay
from qpipe.worker.pte.file import Pte


def run(job: Serialize, out: Path) -> ProgramFacts:
    backend, fixes = backends.for_profile(job.profile), [step.fix for step in loading.load(job.fixes)]
    edits: list[Any] = [fix for fix in fixes if isinstance(fix, Edit)]
    pte, compiled = Pte((job.lower.folder / PROGRAM).read_bytes()), list[Compiled]()
    if any(delegate.id == backend.delegate for delegate in pte.delegates):
        (folder := out / DELEGATES).mkdir()
        options, origins = backend.compile_options(job.vela, folder), _origins(pte, job.lower.facts(LowerFacts))
        for index, delegate in enumerate(pte.delegates):
            partition = Partition(
                graph=pte.payload(delegate),
                options=pte.options(delegate) | options,
                folder=folder,
                expected=job.probe.folder / f"{index}.npz" if job.probe else None,
                fixes=[fix for fix in fixes if fix not in edits],
                origins=origins.get(index, {}),
            )
            compiled.append(backend.compile_partition(partition))
            (folder / f"{index}.tosa").write_bytes(compiled[-1].graph or partition.graph)
        pte = Pte(pte.with_payloads([result.blob for result in compiled], options))
    facts, repairs = contents.describe(pte), [repair for result in compiled for repair in result.repairs]
    overlay = job.overlay and bool(compiled)
    for edit in (*edits, *([Overlay()] if overlay else [])):
        plans = {plan.name: plan for plan in pte.program.execution_plan}
        notes = {method.name: note for method in facts.methods if (note := edit.apply(plans[method.name], method))}
        if notes:
            facts = contents.describe(pte := Pte(pte.serialized(segments=backend.segments)))
        if edit in edits:
            repairs += [Repair(fix=edit.name, node=name, note=note) for name, note in notes.items()]
    (out / PROGRAM).write_bytes(pte.data)
    return facts.model_copy(update={"overlay": overlay, "repairs": repairs}).knowing(
        estimate=[result.estimate for result in compiled],
        stream=[result.stream for result in compiled],
        transposes=[result.transposes for result in compiled],
    )


def _origins(pte: Pte, lowered: LowerFacts) -> dict[int, dict[str, Origin]]:
    """For each delegate, by the name of a tensor."""
    program, found = contents.describe(pte), {}
    placements = filter(None, map(lowered.placement, program.instructions()))
    origins = {origin.node: origin for placement in placements for origin in placement.origins}
    for step in program.instructions():
        if step.delegate is not None and (placement := lowered.placement(step)):
            named = {tensor: origins[node] for tensor, node in placement.tensors.items() if node in origins}
            found[program.delegate_number(step)] = named
    return found
