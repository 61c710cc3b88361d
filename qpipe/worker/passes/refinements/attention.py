from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import attention, graphs


class Attention(Fix):
    """Rewrites `scaled_dot_product_attention` as two products and a softmax, with its factor on the queries alone.

    `folded-gain` then moves that factor into their layer. ExecuTorch's own decomposition multiplies both the queries
    and the keys, and so rounds each of them twice.
    """

    name = "attention"
    kind = "refinement"
    requires = ("integer-only",)
    satisfies = "quantization-error"
    after = ("large-mask",)
    before = ("matrix-product",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "scaled_dot_product_attention"):
            given = graphs.arguments(node)
            if not (
                context.stays_float(node) or any(map(given.get, ("attn_mask", "is_causal", "enable_gqa", "dropout_p")))
            ):
                yield node
                attention.spell_out(node)
