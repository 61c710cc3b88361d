from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, state


class Functionalize(Fix):
    """Turns in-place writes through a view into ordinary operators.

    `y[:, :4] = ...` writes to a view of `y`. Quantizing puts a quantize and a dequantize operator between the two, so
    the write lands in a copy and is lost. The same goes for updating a buffer in place. Where a write is visible
    through another name, the graph is made functional before it is quantized.
    """

    name = "functionalize"
    satisfies = "quantization-error"
    before = ("*",)  # every other pass takes a graph with no writes through views

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        writes = [node for node in graphs.calls(module) if graphs.mutates(node) and state.is_seen_elsewhere(node)]
        yield from writes
        if writes:
            state.functionalize(module)
