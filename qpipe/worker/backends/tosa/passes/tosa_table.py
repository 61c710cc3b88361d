from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.backends.tosa import tables
from qpipe.worker.ir import graphs, patterns, pointwise, qdq
from qpipe.worker.ir.rewrite import Builder, Constants


class TosaTable(Fix):
    """Replaces an elementwise function that is left in float between two quantized tensors with a lookup table.

    ExecuTorch makes tables only for a list of operators, one at a time. At 8 bits this one holds exactly what the
    quantized graph would compute. At 16 bits it joins 513 points with straight lines.
    """

    name = "tosa-table"
    kind = "lowering"
    point = "edge"
    requires = ("tosa-delegate",)
    satisfies = "cpu-fallback"
    after = ("*",)  # its tables look like another operator

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        constants = Constants(module, context.weights)

        def is_inside(node: Node) -> bool:
            is_left = not (patterns.is_annotated(node) or context.stays_float(node))
            return is_left and pointwise.is_pointwise(node, constants)

        for index, quantize in enumerate(qdq.quantizers(module)):
            result = graphs.source(quantize)
            function = pointwise.function_of(result, is_inside, constants)
            if not (function and function.calls and qdq.is_dequantize(argument := function.argument)):
                continue
            types = {qdq.encoding(x).dtype if qdq.has_encoding(x) else None for x in (argument, quantize)}
            if types in ({torch.int8}, {torch.int16}):
                yield result
                build = Builder(quantize, like=result)
                own = build(argument.target, *argument.args)  # one that the CPU reads too would stay there
                quantize.update_arg(0, tables.call(build, own, function.of_values(constants), index))
