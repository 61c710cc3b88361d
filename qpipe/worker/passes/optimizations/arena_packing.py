from collections.abc import Iterator

from qpipe.facts import lifetimes
from qpipe.fixes import Context, Pass, Repaired
from qpipe.worker.passes.program import EditableProgram
from qpipe.worker.pte import arena


class ArenaPacking(Pass[EditableProgram]):
    """Places tensors anew in the RAM that they share, the arena, where that is larger than they ever need at once.

    ExecuTorch tries one order of tensors, and can leave a third of the arena unused. This tries a fixed sequence of
    orders until one reaches that bound, and keeps the smallest.
    """

    name = "arena-packing"
    kind = "optimization"
    point = "program"
    satisfies = "budget"
    float_builds = True

    def apply(self, program: EditableProgram, context: Context) -> Iterator[Repaired]:
        for method in program.facts.methods:
            if arena.obstacle(method) or method.arenas[1] <= lifetimes.peak(lifetimes.passing(method)):
                continue
            if (placement := arena.place(method, overlay=False)).size < method.arenas[1]:
                placement.apply(program.plan(method.name))
                yield Repaired(method.name, f"{method.arenas[1] - placement.size:,} bytes less")
