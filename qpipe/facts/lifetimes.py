"""Works out when each planned tensor of a method is needed."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from qpipe import targets
from qpipe.facts.dataflow import Access, Dataflow
from qpipe.facts.program import Instruction, Method, Tensor

ALIGNMENT = 16
PERSISTENT_ARENA = 2
"""In a program with further methods or with `feeds`, this arena holds what has to outlast a call."""


@dataclass
class Life:
    """A tensor lives from the instruction that writes it to the last that reads it. Inputs and state start at -1."""

    tensor: Tensor
    label: str
    writer: Instruction | None
    start: int
    end: int

    @property
    def size(self) -> int:
        return aligned(self.tensor.bytes)

    def hands_over_to(self, later: "Life") -> bool:
        """Tells whether a delegate copies this tensor in before it copies the other out, so they may share memory."""
        writer = later.writer
        return bool(writer and self.end == later.start > self.start and targets.delegate_kind(writer.op).copies_io)

    def __str__(self) -> str:
        return f"{self.label} ({self.tensor} at offset {self.tensor.offset})"


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def lives(method: Method) -> list[Life]:
    """Lists the planned tensors in the order of their starts."""
    known: dict[int, tuple[Tensor, str, Instruction | None]] = {}
    known |= {x.id: (x, f"input {index}", None) for index, x in enumerate(method.inputs)}
    known |= {x.id: (x, "a mutable buffer", None) for x in method.state}
    given = list(known)
    for call in method.instructions:
        names = {x.id: name for name, x in call.tensors.items() if name.endswith("scratch")}
        names |= {x.id: "scratch" for x in call.writes[1:] if call.kernel and call.delegate is None}
        for x in call.writes:
            known.setdefault(x.base, (x, f"the {names.get(x.id, 'result')} of {call.name}", call))
    accesses = [Access([x.base for x in call.reads], [x.base for x in call.writes]) for call in method.instructions]
    ranges = Dataflow(given, accesses, [*(x.base for x in method.outputs), *(x.id for x in method.state)]).live_ranges()
    return [Life(*found, *ranges[key]) for key, found in known.items() if found[0].arena is not None and found[0].bytes]


def passing(method: Method) -> list[Life]:
    """Lists the tensors in the first arena."""
    return [life for life in lives(method) if life.tensor.arena == 1]


def peak(needed: Iterable[Life]) -> int:
    """Gives the most bytes that are live at once. No plan has a smaller arena."""
    changes = sorted(change for life in needed for change in ((life.start, life.size), (life.end + 0.5, -life.size)))
    return max(itertools.accumulate(size for _, size in changes), default=0)


def covered(extents: Iterable[tuple[int, int]]) -> int:
    """Counts the bytes under some tensors, each an offset and a size. A result may lie over its operand."""
    total = reached = 0
    for offset, size in sorted(extents):
        total, reached = total + max(offset + size - max(offset, reached), 0), max(reached, offset + size)
    return total
