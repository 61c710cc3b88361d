from collections.abc import Iterator

from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from torch.export import default_decompositions
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, rewrite

_MADE_OF_LINEAR_LAYERS = [layer + kind for layer in ("rnn_tanh", "rnn_relu", "gru", "lstm") for kind in ("", "_cell")]


class PortableForm(Fix):
    """Takes a float linear layer or activation apart, into operators that have portable kernels.

    The Cortex-M backend keeps some operators whole, since CMSIS-NN has a kernel for each. One that stays in float
    gets no such kernel, and has no portable one either.
    """

    name = "portable-form"
    kind = "lowering"
    point = "final"
    targets = ("cortex-m",)
    satisfies = "missing-kernels"
    float_builds = True
    essential = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        whole = cortex_m_edge_compile_config().preserve_ops
        for node in graphs.calls(module):
            lacks_a_kernel = node.target in whole or graphs.is_call(node, *_MADE_OF_LINEAR_LAYERS)
            if lacks_a_kernel and not patterns.is_annotated(node):
                yield node
                build, parts = rewrite.Builder(node), rewrite.trace(node, default_decompositions().materialize())
                build.replace(build.inline(parts, node.all_input_nodes))
