"""Plans the arena. Each method has all of its first part, and the second holds what outlasts a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qpipe.facts.dataflow import Access, Dataflow
from qpipe.facts.lifetimes import aligned
from qpipe.facts.packing import Allocation, pack
from qpipe.worker.backends.standalone.schedule import Call, Schedule
from qpipe.worker.backends.standalone.views import Buffer, View


@dataclass(frozen=True)
class MethodPlan:
    calls: list[Call]
    """These are the schedule's, and then any that copy state to its place."""
    offsets: dict[Buffer, int]
    """These buffers lie in the first part."""
    persistent: dict[Buffer, Buffer]
    """Each of these lies in the second part, in the place of an input of the graph."""
    size: int


def plan(scheduled: Schedule, state: int, fed: Sequence[int]) -> MethodPlan:
    """Plans a method whose last `state` inputs and outputs are its state. Outputs feed the inputs at `fed`."""
    old, new = (buffers[len(buffers) - state :] for buffers in (scheduled.inputs, scheduled.outputs))
    persistent = {x: x for x in (*old, *(scheduled.inputs[at] for at in fed))}
    calls, ranges = list(scheduled.calls), _live_ranges(scheduled.inputs, scheduled.calls, scheduled.outputs)
    for before, after in zip(old, new, strict=True):
        if after is not before and _may_replace(after, before, calls, ranges):
            persistent[after] = before
        elif after is not before:
            destination = View.of(Buffer(after.name, after.dtype, after.shape))
            calls.append(Call(View.of(after), destination, after.name))
            persistent[destination.buffer] = before
    ranges = _live_ranges(scheduled.inputs, calls, scheduled.outputs)
    offsets, size = _place(calls, {buffer: span for buffer, span in ranges.items() if buffer not in persistent})
    return MethodPlan(calls, offsets, persistent, size)


Ranges = Mapping[Buffer, tuple[int, int]]


def _live_ranges(inputs: list[Buffer], calls: list[Call], outputs: list[Buffer]) -> Ranges:
    return Dataflow(inputs, [Access(call.reads, [call.destination.buffer]) for call in calls], outputs).live_ranges()


def _may_replace(new: Buffer, old: Buffer, calls: list[Call], ranges: Ranges) -> bool:
    first_write, last_read = ranges[new][0], ranges[old][1]
    return last_read < first_write or (last_read == first_write and calls[first_write].may_overwrite(old))


def _place(calls: list[Call], ranges: Ranges) -> tuple[dict[Buffer, int], int]:
    """Gives each buffer its offset. One that is written over a dying operand shares that one's allocation."""
    shared: dict[Buffer, int] = {}
    allocations: list[Allocation] = []
    spans: list[tuple[int, int]] = []
    for buffer, (start, end) in ranges.items():
        operands = calls[start].reads if start >= 0 else []
        dying = (
            x for x in operands if x in ranges and ranges[x][1] == start and _may_replace(buffer, x, calls, ranges)
        )
        if overwritten := next(dying, None):
            shared[buffer] = index = shared[overwritten]
            spans[index] = spans[index][0], end
        else:
            shared[buffer] = len(allocations)
            allocations.append(Allocation(aligned(buffer.bytes)))
            spans.append((start, end))
    for index, (start, _) in enumerate(spans):
        for earlier in (other for other in range(index) if spans[other][1] >= start):
            allocations[index].neighbours.append(earlier)
            allocations[earlier].neighbours.append(index)
    live = (x.size + sum(allocations[y].size for y in x.neighbours if y < at) for at, x in enumerate(allocations))
    offsets, size = pack(allocations, max(live, default=0))
    return {buffer: offsets[index] for buffer, index in shared.items()}, size
