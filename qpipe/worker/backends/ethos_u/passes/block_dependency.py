from collections.abc import Iterable

from qpipe.fixes import Context
from qpipe.worker.backends.ethos_u.vela.compilation import Compilation
from qpipe.worker.backends.ethos_u.vela.sites import VelaFix


class BlockDependency(VelaFix):
    """Lowers an operation's `BLOCKDEP` until it reads nothing that the one before it has yet to write.

    `BLOCKDEP` says by how many blocks two operations may overlap. On the U55 and U65, where both operands of an
    elementwise operation come from the operation before it, Vela works the value out for the second alone, as in
    `gate * value` after a `chunk`. The fix edits the command stream, and leaves the graph as it is.
    """

    name = "block-dependency"
    after = ("equivalent-form",)  # it edits the stream that the others lead to

    def apply(self, compilation: Compilation, context: Context) -> Iterable[str]:
        if not compilation.fault(but_blockdep=True) and (early := compilation.stream.early_starts):
            lowest_last = sorted(early, key=lambda hazard: -hazard.safe)
            notes = {x.chain[0].command.offset: f"BLOCKDEP {x.safe} in place of {x.blockdep}" for x in lowest_last}
            compilation.stream, compilation.edits[self.name] = compilation.stream.with_lowered_blockdep(), notes
        return ()
