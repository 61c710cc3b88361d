"""The read of a mutable buffer, cut off from its write."""

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, state


class StateRead(Fix):
    """Joins the read of a mutable buffer to its write again.

    Before annotating, a pass gives each use of a buffer a name of its own, and a quantizer may put an observer before
    the write. Either way the buffer that is read looks constant, and conversion folds it, so every call sees the
    initial value.
    """

    name = "state-read"
    point = "prepared"
    satisfies = "state"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        return (write for write in filter(graphs.mutates, graphs.calls(module)) if state.rejoin(module, write))
