from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import state
from qpipe.worker.quantize import sharing


class StateRange(Fix):
    """Gives a mutable buffer one quantization range, wherever it is read or written.

    A quantizer takes the write and each read for tensors of their own. With different scales the state is rounded twice
    in every call, and the error is carried on to the next.
    """

    name = "state-range"
    kind = "refinement"
    point = "calibrated"
    satisfies = "quantization-error"
    after = ("range-margin", "input-grid", "small-factors")  # they move ranges

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for shared in sharing.share_ranges(module, state.buffers(module).values()):
            yield shared.values[0]
