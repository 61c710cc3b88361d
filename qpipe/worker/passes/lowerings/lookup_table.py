"""Float work between a DQ and a Q that a table can do."""

from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node, map_arg

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, patterns, qdq
from qpipe.worker.ir.rewrite import Builder, Constants


class LookupTable(Fix):
    """Replaces any elementwise function between a DQ and a Q with a table of 256 bytes.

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
            return patterns.is_pointwise(node, constants) and not context.stays_float(node)

        for quantize in qdq.quantizers(module):
            result = graphs.source(quantize)
            root = patterns.pointwise_root(result, is_inside, constants)
            if not (root and qdq.is_dequantize(root) and graphs.shape(root) == graphs.shape(quantize)):
                if is_inside(result):
                    yield Declined(result, "it is not a function of one quantized tensor")
                continue
            codes = graphs.source(root)
            if graphs.value(codes).dtype == graphs.value(quantize).dtype == torch.int8:
                yield result
                table = _evaluate(quantize, codes, constants).flatten()
                build = Builder(quantize, like=result)
                build.replace(build(ops.edge.cortex_m.quantized_activation.default, codes, build.constant(table)))


def _evaluate(node: Node, codes: Node, constants: Constants) -> Any:
    if node is codes:
        return torch.arange(-128, 128, dtype=torch.int8)
    if node in constants:
        return constants[node].flatten()[0]
    target: Any = node.target
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: _evaluate(x, codes, constants))
    return target(*args, **kwargs)
