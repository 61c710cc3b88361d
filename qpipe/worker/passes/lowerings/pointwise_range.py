from collections.abc import Container, Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, pointwise
from qpipe.worker.passes.lowering import lacks
from qpipe.worker.quantize import tables


class PointwiseRange(Fix):
    """Prepares an elementwise function of one tensor for a lookup table, by quantizing only its argument and result.

    It takes the longest such function around any operator that has no kernel: Mish, `where(x > 0, x, 0.2 * x)`, or on
    Cortex-M arithmetic with a number, as in `(1 - z) / 2`. There it takes any two operators in a row too.
    `lookup-table` or `tosa-table` then makes the table.

    The Cortex-M quantizer does take `hardsigmoid` after a convolution, but folds it in by a trick that holds for one
    range only. It takes any `hardswish`, but has a kernel only for one that follows a convolution or a linear layer.
    """

    name = "pointwise-range"
    kind = "lowering"
    requires = ("integer-only",)
    satisfies = "cpu-fallback"
    after = ("output-scales",)  # it annotates nodes for the quantizer, so nothing may rewrite them later

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        fixed = graphs.constants(module)

        def may_join(node: Node) -> bool:
            return not (context.stays_float(node) or graphs.writes_state(node) or _is_fused_clamp(node, fixed))

        for function in pointwise.functions(module, may_join, fixed):
            lacking = [node for node in function.calls if _has_no_kernel(node, context, fixed)]
            if lacking or (len(function.calls) > 1 and not context.target.takes_numbers):
                yield (lacking or function.calls)[-1]
                tables.request(function)


def _is_fused_clamp(node: Node, fixed: Container[Node]) -> bool:
    """A clamp that is fused into its layer is free, and narrows the range that the table has to cover."""
    if not graphs.clamp_bounds(node) or len((layer := graphs.source(node)).users) > 1:
        return False
    is_a_sum = graphs.is_call(layer, "add", "sub") and sum(x not in fixed for x in layer.all_input_nodes) == 2
    return is_a_sum or graphs.is_call(layer, "batch_norm", "linear", "conv1d", "conv2d", "conv_transpose2d")


def _has_no_kernel(node: Node, context: Context, fixed: Container[Node]) -> bool:
    if lacks(node, context) or not graphs.is_float(node) or not graphs.is_float(graphs.source(node)):
        return True
    if context.target.takes_numbers:
        # Arm's passes take such a power's codes for floats, and then refuse to pool them.
        return graphs.is_call(node, "pow") and isinstance(exponent := node.args[1], float) and exponent > 1
    has_a_number = not all(isinstance(x, Node) and x not in fixed for x in node.args[:2])
    return (graphs.is_call(node, "add", "sub", "mul", "div") and has_a_number) or _stands_alone(node)


def _stands_alone(node: Node) -> bool:
    """Tells whether a call is a `hardswish` with no layer of its own to be fused with."""
    if not graphs.is_call(node, "hardswish"):
        return False
    layer = graphs.source(node)
    if graphs.is_call(layer, "batch_norm") and len(layer.users) == 1:
        layer = graphs.source(layer)
    return not graphs.is_call(layer, "conv2d", "linear") or len(layer.users) > 1
