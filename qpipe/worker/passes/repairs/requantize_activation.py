from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, qdq


class RequantizeActivation(Fix):
    """Quantizes the input of a ReLU or other clamp, where the range of its output does not do the clamping.

    Otherwise the backend folds the activation into the operator before it, and the clamp is lost. The input gets the
    activation's own scale, so the quantized graph computes exactly what it did, and Vela fuses the clamp back in.
    """

    name = "requantize-activation"
    point = "converted"
    requires = ("integer-only",)
    satisfies = "unfused-activation"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for activation, quantize in list(patterns.unfused_activations(module)):
            yield activation
            activation.update_arg(0, qdq.round_trip(graphs.source(activation), qdq.encoding(quantize), activation))
