"""Elementwise functions that the Cortex-M quantizer passes over."""

from collections.abc import Iterator

import torch
from executorch.backends.cortex_m.quantizer.pattern_matcher import PatternMatcher
from executorch.backends.cortex_m.quantizer.quantization_configs import INT8_ACTIVATION_PER_TENSOR_QSPEC
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


class PointwiseRange(Fix):
    """Gives an elementwise function that has no kernel a quantized result, ready for `lookup-table`.

    The Cortex-M quantizer passes over arithmetic with a scalar, as in `(1 - z) / 2`, and over activations such as
    `leaky_relu`, and then over any data movement after them. It does take `hardsigmoid` after a convolution, but folds
    it in by a trick that holds for one range only. It takes any `hardswish`, but has a kernel only for one that follows
    a convolution or a linear layer.
    """

    name = "pointwise-range"
    kind = "lowering"
    point = "float"
    targets = ("cortex-m",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        fixed = graphs.constants(module)

        def has_no_kernel(node: Node) -> bool:
            if not patterns.is_pointwise(node, fixed) or not graphs.is_float(node) or context.stays_float(node):
                return False
            variables = {x for x in node.all_input_nodes if x not in fixed}
            with_scalar = graphs.is_call(node, "add", "sub", "mul", "div") and not all(
                x in variables for x in node.args[:2]
            )
            unknown = node.target not in context.annotated or graphs.is_call(node, "hardsigmoid") or _stands_alone(node)
            return len(variables) == 1 and all(map(graphs.is_float, variables)) and (with_scalar or unknown)

        for node in filter(has_no_kernel, graphs.calls(module, "rsub")):
            # The quantizer would replace it, annotation and all.
            given, build = graphs.arguments(node), Builder(node)
            build.replace(
                build(aten.add.Tensor, build(aten.mul.Tensor, given["self"], -given["alpha"]), given["other"])
            )
        chain = list(filter(has_no_kernel, graphs.calls(module)))
        for node in chain:
            node.meta[PatternMatcher.Q_PATTERN_MATCHED_KEY] = True  # so that no pattern claims it
            ends = [node] if any(user not in chain for user in node.users) else []
            yield from ends
            for state in [x for x in node.all_input_nodes if x.op == "get_attr" and x not in fixed]:
                # An annotation on the buffer itself is lost when the quantizer traces the graph again.
                ends.append(Builder(node)(aten.view.default, state, graphs.shape(state)))
                node.replace_input_with(state, ends[-1])
            for tensor in ends:
                tensor.meta["quantization_annotation"] = QuantizationAnnotation(
                    {}, INT8_ACTIVATION_PER_TENSOR_QSPEC, _annotated=True
                )


def _stands_alone(node: Node) -> bool:
    """A `hardswish` with no layer of its own to be fused with."""
    if not graphs.is_call(node, "hardswish"):
        return False
    layer = graphs.source(node)
    if graphs.is_call(layer, "batch_norm") and len(layer.users) == 1:
        layer = graphs.source(layer)
    return not graphs.is_call(layer, "conv2d", "linear") or len(layer.users) > 1
