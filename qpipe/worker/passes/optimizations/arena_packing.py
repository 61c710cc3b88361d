"""Arenas with holes."""

from typing import Any

from qpipe.facts import lifetimes
from qpipe.facts.program import Method
from qpipe.worker.pte import arena
from qpipe.worker.pte.edits import Edit


class ArenaPacking(Edit):
    """Places the tensors anew, where the arena is larger than the most bytes that are ever live at once.

    ExecuTorch tries one order of tensors, and can leave a third of the arena unused. This tries a fixed sequence of
    orders until one reaches that bound, and keeps the smallest.
    """

    name = "arena-packing"

    def apply(self, plan: Any, method: Method) -> str | None:
        if arena.obstacle(method) or method.arenas[1] <= lifetimes.peak(lifetimes.passing(method)):
            return None
        if (placement := arena.place(method, overlay=False)).size >= method.arenas[1]:
            return None
        placement.apply(plan)
        return f"{method.arenas[1] - placement.size:,} bytes less"
