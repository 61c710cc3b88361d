from collections.abc import Iterator

import torch
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, pointwise, qdq
from qpipe.worker.ir.rewrite import Builder, Constants


class LookupTable(Fix):
    """Replaces any elementwise function from one 8-bit tensor to another with a lookup table of 256 bytes.

    An 8-bit tensor has 256 values, so scalar operands, activations with no kernel of their own, and plain changes of
    scale need no float arithmetic. The table holds exactly what the quantized graph would compute.
    """

    name = "lookup-table"
    kind = "lowering"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        constants = Constants(module, context.weights)

        def is_inside(node: Node) -> bool:
            return pointwise.is_pointwise(node, constants) and not context.stays_float(node)

        for quantize in qdq.quantizers(module):
            result = graphs.source(quantize)
            function = pointwise.function_of(result, is_inside, constants)
            if not (function and qdq.has_encoding(function.argument) and qdq.is_dequantize(function.argument)):
                if is_inside(result):
                    yield Declined(result, "it is not a function of one quantized tensor")
                continue
            codes = graphs.source(function.argument)
            if graphs.value(codes).dtype == graphs.value(quantize).dtype == torch.int8:
                yield result
                values = function.of_values(constants)(qdq.encoding(function.argument).decode(torch.arange(-128, 128)))
                table, build = qdq.encoding(quantize).encode(values), Builder(quantize, like=result)
                build.replace(build(ops.edge.cortex_m.quantized_activation.default, codes, build.constant(table)))
