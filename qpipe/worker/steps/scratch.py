"""Finds the moment at which the NPU's scratch is fullest, in a program that takes too much RAM."""

from pathlib import Path

from qpipe.facts import Origin
from qpipe.facts.diagnosis import LiveTensor, Peak, ScratchFacts
from qpipe.facts.model import LowerFacts, Placement
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import DELEGATES, PROGRAM, Scratch
from qpipe.worker.pte import contents, support
from qpipe.worker.pte.file import Pte
from qpipe.worker.pte.support import ScratchUse


def run(job: Scratch, out: Path) -> ScratchFacts:
    pte, lowered = Pte((job.program.folder / PROGRAM).read_bytes()), job.lower.facts(LowerFacts)
    program = contents.describe(pte) if job.program.facts(ProgramFacts).firmware else job.program.facts(ProgramFacts)
    calls = (x for x in program.instructions() if x.delegate is not None)
    call = max(calls, key=lambda x: program.delegates[program.delegate_number(x)].scratch_bytes)
    payload = pte.payloads(job.program.folder / DELEGATES)[program.delegate_number(call)]
    placement, memories = (
        lowered.placement(call) or Placement(origins=[]),
        support.for_delegate(call.op).scratch(payload),
    )
    return ScratchFacts(peaks=[_peak(name, call.method, x, placement) for name, x in memories.items() if x])


def _peak(memory: str, method: str, allocations: list[ScratchUse], placement: Placement) -> Peak:
    def alive(time: int) -> list[ScratchUse]:
        return [x for x in allocations if x.first <= time <= x.last]

    def origin(allocation: ScratchUse) -> Origin | None:
        node = placement.call_of(allocation.tensor)
        return next((x for x in placement.origins if x.node == node), None)

    def described(allocation: ScratchUse) -> LiveTensor:
        if allocation.role == "input":
            return LiveTensor(what="an input of the NPU", bytes=allocation.bytes)
        place = origin(allocation)
        what = f"the {allocation.role} of {place.op if place else 'a layer'}"
        return LiveTensor(what=what, origin=place, bytes=allocation.bytes)

    fullest = max((alive(x.first) for x in allocations), key=lambda tensors: sum(x.bytes for x in tensors))
    tensors, results = list(map(described, fullest)), [x for x in fullest if x.role == "result"]
    running = {origin(x) for x in results if x.first == max(y.first for y in results)}
    layers = [x for x in placement.origins if x in running] or placement.origins[:1]
    return Peak(memory=memory, method=method, bytes=sum(x.bytes for x in fullest), layers=layers, tensors=tensors)
