"""Clamps that the backends would fold away."""

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, qdq


class RequantizeActivation(Fix):
    """Puts a Q and a DQ before an activation whose output range does not do its clamping.

    Without them the backend folds the activation into the operator before it, and the clamp is lost. They use the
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
