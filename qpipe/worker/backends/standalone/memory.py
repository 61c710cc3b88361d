"""Plans the arena. Each method has all of its first part, and the second holds what outlasts a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qpipe.facts.dataflow import Access, Dataflow
from qpipe.facts.lifetimes import aligned
from qpipe.facts.packing import Allocation, pack
from qpipe.worker.backends.standalone.chains import Chain
from qpipe.worker.backends.standalone.kernels.loops import LoopStage
from qpipe.worker.backends.standalone.schedule import Call, Schedule
from qpipe.worker.backends.standalone.tradeoffs import Tradeoff
from qpipe.worker.backends.standalone.views import Buffer, View

CACHE_LINE = 32
"""Each part of the arena is whole cache lines, which are also the units that a memory protection unit guards."""


@dataclass(frozen=True)
class MethodPlan:
    chains: list[Chain]
    """These compute the schedule's calls, and then any that copy state to its place."""
    offsets: dict[Buffer, int]
    """These buffers lie in the first part."""
    persistent: dict[Buffer, Buffer]
    """Each of these lies in the second part, in the place of an input of the graph."""
    size: int


def plan(scheduled: Schedule, state: int, fed: Sequence[int], chosen: Tradeoff) -> MethodPlan:
    """Plans a method whose last `state` inputs and outputs are its state. Outputs feed the inputs at `fed`."""
    old, new = (buffers[len(buffers) - state :] for buffers in (scheduled.inputs, scheduled.outputs))
    persistent = {x: x for x in (*old, *(scheduled.inputs[at] for at in fed))}
    chains = list(chosen.chains)
    ranges = _live_ranges(scheduled, chains)
    for before, after in zip(old, new, strict=True):
        if after is not before and _may_replace(after, before, chains, ranges):
            persistent[after] = before
        elif after is not before:
            destination = View.of(Buffer(after.name, after.dtype, after.shape))
            chains.append(Chain([LoopStage(Call(View.of(after), destination, after.name), chains[0].stages[0].core)]))
            persistent[destination.buffer] = before
    ranges = {buffer: span for buffer, span in _live_ranges(scheduled, chains).items() if buffer not in persistent}
    offsets, size = _place(chains, ranges, aligned(chosen.peak_bytes - sum(x.bytes for x in {*persistent.values()})))
    return MethodPlan(chains, offsets, persistent, size)


Ranges = Mapping[Buffer, tuple[int, int]]


def _live_ranges(scheduled: Schedule, chains: list[Chain]) -> Ranges:
    accesses = [Access(x.reads, x.writes) for x in chains]
    return Dataflow(scheduled.inputs, accesses, scheduled.outputs).live_ranges()


def _may_replace(new: Buffer, old: Buffer, chains: list[Chain], ranges: Ranges) -> bool:
    first_write, last_read = ranges[new][0], ranges[old][1]
    return last_read < first_write or (last_read == first_write and chains[first_write].leads.get(old) == 0)


def _place(chains: list[Chain], ranges: Ranges, bound: int) -> tuple[dict[Buffer, int], int]:
    """Gives each buffer its offset. A result may overlap an operand that dies in the same call."""
    allocations = [Allocation(aligned(buffer.bytes)) for buffer in ranges]
    live: dict[int, Buffer] = {}
    for index, (buffer, (start, _)) in enumerate(ranges.items()):
        live = {at: other for at, other in live.items() if ranges[other][1] >= start}
        leads = chains[start].leads if start >= 0 and chains[start].result is buffer else {}
        is_copied = start >= 0 and chains[start].overlay  # so the operands are free by the time that it is written
        for at, other in live.items():
            if is_copied and ranges[other][0] < ranges[other][1] == start:
                continue
            allocations[index].neighbours.append(at)
            allocations[at].neighbours.append(index)
            if other in leads and ranges[other][1] == start:
                allocations[index].leads[at] = min(aligned(leads[other]), allocations[index].size)
        live[index] = buffer
        _keep_clear_of_overlays(allocations[index], buffer, ranges[buffer], chains)
    offsets, size = pack(allocations, bound, first=[at for at, x in enumerate(allocations) if x.slots])
    return dict(zip(ranges, offsets, strict=True)), max([size, *(aligned(x.overlay.size) for x in chains if x.overlay)])


def _keep_clear_of_overlays(allocation: Allocation, buffer: Buffer, span: tuple[int, int], chains: list[Chain]) -> None:
    start, end = span
    for at, chain in enumerate(chains[: end + 1]):
        if at < start or not (overlay := chain.overlay):
            continue
        if start < at < end:
            allocation.barred.append((0, aligned(overlay.size, CACHE_LINE)))
        else:
            for other, offset in overlay.outputs if start == at else overlay.inputs:
                (allocation.slots if other is buffer else allocation.barred).append((offset, offset + other.bytes))
