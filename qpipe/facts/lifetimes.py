"""When each planned tensor of a method is needed."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from qpipe import targets
from qpipe.facts.program import Instruction, Method, Tensor

ALIGNMENT = 16
PERSISTENT_ARENA = 2
"""In a program with further methods or with `feeds`, it holds what has to outlast a call."""


@dataclass
class Life:
    """From the instruction that writes it to the last that reads it. Inputs and state are there at -1."""

    tensor: Tensor
    label: str
    step: Instruction | None
    start: int
    end: int

    @property
    def size(self) -> int:
        return aligned(self.tensor.bytes)

    def hands_over_to(self, later: "Life") -> bool:
        """Whether a delegate copies this one in before it copies the other out, so that they may share memory."""
        step = later.step
        return bool(step and self.end == later.start > self.start and targets.delegate_kind(step.op).copies_io)

    def __str__(self) -> str:
        return f"{self.label} ({self.tensor} at offset {self.tensor.offset})"


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def lives(method: Method) -> list[Life]:
    """In the order of their starts."""
    last = len(method.instructions)
    found = {x.id: Life(x, f"input {index}", None, -1, -1) for index, x in enumerate(method.inputs)}
    found |= {x.id: Life(x, "a mutable buffer", None, -1, last) for x in method.state}
    for step in method.instructions:
        names = {x.id: name for name, x in step.tensors.items() if name.endswith("scratch")}
        for tensor in step.writes:
            label = f"the {names.get(tensor.id, 'result')} of {step.name}"
            found.setdefault(tensor.base, Life(tensor, label, step, step.index, step.index))
        for tensor in (*step.reads, *step.writes):
            if life := found.get(tensor.base):
                life.end = max(life.end, step.index)
    for tensor in method.outputs:
        if life := found.get(tensor.base):
            life.end = last
    return [life for life in found.values() if life.tensor.arena is not None and life.tensor.bytes]


def passing(method: Method) -> list[Life]:
    """Those in the first arena."""
    return [life for life in lives(method) if life.tensor.arena == 1]


def peak(needed: Iterable[Life]) -> int:
    """The most bytes that are live at once. No plan has a smaller arena."""
    changes = sorted(change for life in needed for change in ((life.start, life.size), (life.end + 0.5, -life.size)))
    return max(itertools.accumulate(size for _, size in changes), default=0)
