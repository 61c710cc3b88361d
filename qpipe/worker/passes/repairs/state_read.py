"""The read of a mutable buffer, cut off from its write."""

from collections.abc import Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs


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
        for write in filter(graphs.mutates, graphs.calls(module)):
            buffer = graphs.unobserved(graphs.source(write))
            if buffer.op != "get_attr":
                continue
            state = graphs.attribute(module, buffer)
            twins = [
                node
                for node in module.graph.find_nodes(op="get_attr")
                if isinstance(other := graphs.attribute(module, node), Tensor) and other.is_set_to(state)
            ]
            if len(twins) > 1 or graphs.source(write) is not buffer:
                yield write
                first = min(twins)
                for twin in twins:
                    twin.replace_all_uses_with(first)
                write.update_arg(0, first)
