"""Operations that the NPU may start before their operands are written."""

from qpipe.worker.backends.ethos_u.vela import ordering
from qpipe.worker.backends.ethos_u.vela.compiler import Stream
from qpipe.worker.backends.ethos_u.vela.ordering import Edit
from qpipe.worker.backends.ethos_u.vela.sites import VelaFix


class BlockDependency(VelaFix):
    """Lowers an operation's `BLOCKDEP` until it reads nothing that the one before it has yet to write.

    `BLOCKDEP` says by how many blocks two operations may overlap. On the U55 and U65, where both operands of an
    elementwise operation come from the operation before it, Vela works the value out for the second alone, as in
    `gate * value` after a `chunk`. The fix edits the command stream, and leaves the graph as it is.
    """

    name = "block-dependency"
    targets = ("ethos-u",)

    def edit(self, stream: Stream) -> Edit | None:
        return ordering.lowered_blockdep(stream)
