"""Does every tensor have memory of its own while it is needed?"""

from collections.abc import Iterator
from dataclasses import dataclass

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import Instruction, Method, ProgramFacts, Tensor


@dataclass
class _Life:
    tensor: Tensor
    label: str
    step: Instruction | None
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.label} ({self.tensor} at offset {self.tensor.offset})"


class MemoryPlan(Check):
    """Live tensors and scratch buffers neither overlap nor leave their arena.

    The program fixes every tensor's place in memory ahead of time, and the runtime trusts it. Scratch buffers matter
    most here, because no run on the host ever writes to them.

    A finding means a fault in a custom pass or memory planner, or a damaged file.
    """

    name = "memory-plan"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        methods = evidence[ProgramFacts].methods
        for method in methods:
            for life, problem in _faults(method):
                yield Finding(
                    message=f"{life} {problem}",
                    why="on the device, writing it destroys other data",
                    hint="build it again without custom passes or a custom memory planner",
                    origin=evidence.origin(life.step) if life.step else None,
                )
        if any(method.branches for method in methods):
            raise Skip("the program branches, so only the bounds of its arenas were checked")


def _lives(method: Method) -> list[_Life]:
    last = len(method.instructions)
    lives = {x.id: _Life(x, f"input {index}", None, -1, -1) for index, x in enumerate(method.inputs)}
    lives |= {x.id: _Life(x, "a mutable buffer", None, -1, last) for x in method.state}
    for step in method.instructions:
        names = {x.id: name for name, x in step.tensors.items() if name.endswith("scratch")}
        for tensor in step.writes:
            label = f"the {names.get(tensor.id, 'result')} of {step.name}"
            lives.setdefault(tensor.base, _Life(tensor, label, step, step.index, step.index))
        for tensor in (*step.reads, *step.writes):
            if life := lives.get(tensor.base):
                life.end = max(life.end, step.index)
    for tensor in method.outputs:
        if life := lives.get(tensor.base):
            life.end = last
    return [life for life in lives.values() if life.tensor.arena is not None and life.tensor.bytes]


def _faults(method: Method) -> Iterator[tuple[_Life, str]]:
    live: list[_Life] = []
    for life in _lives(method):
        tensor = life.tensor
        size = method.arenas[tensor.arena] if tensor.arena and tensor.arena < len(method.arenas) else 0
        if tensor.offset + tensor.bytes > size:
            yield life, f"leaves arena {tensor.arena}, which has {size} bytes"
        live = [other for other in live if other.end >= life.start and not method.branches]
        for other in live:
            in_place = life.step and life.step.name.endswith("_") and other.tensor.offset == tensor.offset
            apart = (
                other.tensor.offset >= tensor.offset + tensor.bytes
                or tensor.offset >= other.tensor.offset + other.tensor.bytes
            )
            if other.tensor.arena == tensor.arena and not apart and not in_place:
                yield life, f"overlaps {other}, which is still needed"
        live.append(life)
