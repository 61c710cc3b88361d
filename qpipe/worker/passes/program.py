"""Runs passes on a finished program."""

import itertools
from typing import Any

from qpipe.facts import lifetimes
from qpipe.worker.passes.graph import PassGraph
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte


class EditableProgram(PassGraph):
    """Passes change ExecuTorch's execution plans in place, and report the names of the methods that they change."""

    def __init__(self, pte: Pte, *, segments: bool) -> None:
        self.pte, self.facts, self._segments = pte, contents.describe(pte), segments

    def __str__(self) -> str:
        return "\n".join(str(life) for method in self.facts.methods for life in lifetimes.lives(method))

    def plan(self, method: str) -> Any:
        return self.pte.plan(method)

    def tidy(self) -> None:
        self.pte = Pte(self.pte.serialized(segments=self._segments))
        self.facts = contents.describe(self.pte)

    def verify(self) -> None:
        for method in self.facts.methods:
            for a, b in itertools.combinations(lifetimes.passing(method), 2):
                overlap = max(a.tensor.offset, b.tensor.offset) < min(x.tensor.offset + x.tensor.bytes for x in (a, b))
                assert not overlap or a.end < b.start or a.hands_over_to(b), f"{a} and {b} share memory"
