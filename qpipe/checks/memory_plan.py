from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts import own
from qpipe.facts.lifetimes import Life, lives
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import Instruction, Method, ProgramFacts, Tensor
from qpipe.facts.signature import ProgramSignature


class MemoryPlan(Check):
    """Tensors and scratch buffers that are in use at the same time do not overlap, and stay within their arena.

    The program gives every tensor a fixed offset in a buffer (an arena) ahead of time, and the runtime trusts that
    plan. Scratch buffers matter most here, because no run on the host ever writes to them.

    A build's methods share their arenas. So state, and any input that an output feeds, must not overlap anything in any
    method.

    With `firmware.overlay`, the NPU's scratch and any kernel's temporary memory share the start of the arena. Nothing
    that is needed after such a call may lie there. The exception is an input or output of the NPU that lies exactly
    where the runtime copies it to or from.

    A finding means a fault in a custom pass or memory planner, or a damaged file.
    """

    name = "memory-plan"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        program = evidence[ProgramFacts]
        for method in program.methods:
            overlaid = _overlay_faults(method, program) if program.overlay else ()
            shared = () if evidence.is_audit else _sharing_faults(method, program, evidence.get(LowerFacts))
            for life, problem in (*_faults(method), *overlaid, *shared):
                yield Finding(
                    message=f"{life} {problem}",
                    why="on the device, writing it destroys other data",
                    hint="build it again without custom passes or a custom memory planner",
                    origin=evidence.origin(life.writer) if life.writer else None,
                    method=method.name,
                )
        if any(method.branches for method in program.methods):
            raise Skip("the program branches, so only the bounds of its arenas were checked")


def _faults(method: Method) -> Iterator[tuple[Life, str]]:
    live: list[Life] = []
    for life in lives(method):
        tensor = life.tensor
        size = method.arenas[tensor.arena] if tensor.arena and tensor.arena < len(method.arenas) else 0
        if tensor.offset + tensor.bytes > size:
            yield life, f"leaves arena {tensor.arena}, which has {size} bytes"
        live = [other for other in live if other.end >= life.start and not method.branches]
        for other in live:
            is_free = life.writer and (other.end == life.start or not life.writer.kernel)
            in_place = is_free and life.writer and life.writer.may_overlap(tensor, other.tensor)
            if _overlap(other.tensor, tensor) and not (in_place or other.hands_over_to(life)):
                yield life, f"overlaps {other}, which is still needed"
        live.append(life)


def _sharing_faults(
    method: Method, program: ProgramFacts, ports: ProgramSignature | None
) -> Iterator[tuple[Life, str]]:
    """Finds overlaps with what has to outlast a call. A .pte alone shows neither fed inputs nor shared arenas."""
    fed = [ports.inputs[index] for index in ports.feeds.values()] if ports else []
    pairs = zip(method.inputs, own(ports.inputs, method.name) if ports else (), strict=False)
    persistent = [*method.state, *(tensor for tensor, port in pairs if port in fed)]
    for life in (life for life in lives(method) if life.tensor in persistent):
        is_state = life.tensor in method.state
        if not is_state and any(output.base == life.tensor.id for output in method.outputs):
            yield life, "is fed, and is also an output"
        for other in (x for x in program.methods if not (is_state and x is method)):  # `_faults` covers that one
            for neighbour in (x for x in lives(other) if _overlap(life.tensor, x.tensor)):
                coincides = (neighbour.tensor.offset, neighbour.tensor.bytes) == (life.tensor.offset, life.tensor.bytes)
                is_shared = is_state and neighbour.tensor in other.state and coincides
                if not is_shared and (other.name, neighbour.tensor) != (method.name, life.tensor):
                    yield life, f"has to outlast the call, and overlaps {neighbour} in {other.name}"


def _overlap(one: Tensor, other: Tensor) -> bool:
    return (
        one.arena == other.arena and one.offset < other.offset + other.bytes and other.offset < one.offset + one.bytes
    )


def _overlay_faults(method: Method, program: ProgramFacts) -> Iterator[tuple[Life, str]]:
    temporary = max(program.allocators(bits).temporary for bits in method.allocators)
    for life in lives(method):
        if life.tensor.arena != 1:
            if program.arenas[0] + life.tensor.offset < temporary:
                yield life, "has to outlast the call, and lies in the temporary memory"
            continue
        if life.tensor in method.state and life.tensor.offset < max(x.temporary for x in method.allocators.values()):
            yield life, "lies in the temporary memory, which loading the method writes to"
        for call in method.instructions[max(life.start, 0) : life.end + 1]:
            if life.tensor.offset < method.temporary_bytes(call) and (problem := _clash(method, call, life)):
                yield life, problem


def _clash(method: Method, call: Instruction, life: Life) -> str | None:
    """Says what is wrong, if anything, with a tensor that lies in a call's temporary memory."""
    if call.delegate is None or life.start < call.index < life.end:
        return f"lies in the temporary memory of {call.name}, and is still needed"
    delegate, tensor = method.delegates[call.delegate], life.tensor
    copied = (call.writes, delegate.outputs) if life.start == call.index else (call.reads, delegate.inputs)
    for other, slot in zip(copied[0], copied[1] or (), strict=False):
        offset = slot.offset or 0
        is_own = other.base == tensor.base and offset == tensor.offset
        if not is_own and offset < tensor.offset + tensor.bytes and tensor.offset < offset + other.bytes:
            return f"overlaps the slot at offset {offset} of partition {call.delegate}'s scratch"
    return None
