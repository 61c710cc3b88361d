from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.ir import graphs, patterns, products
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.passes.lowering import Lowering


class ConvolutionLowering(Lowering):
    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        """Folds batch norms first, as the quantizer folds none across the data movement that ends a decomposition."""
        for norm in graphs.calls(module, "batch_norm"):
            layer = graphs.source(norm)
            is_convolution = graphs.schema(layer) and "groups" in graphs.arguments(layer) and len(layer.users) == 1
            is_lowered = is_convolution and self.decomposition(layer, context)
            if is_lowered and not any(map(context.stays_float, (layer, norm))):
                _fold(norm, layer, Constants(module))
        yield from super().apply(module, context)


def _fold(norm: Node, layer: Node, constants: Constants) -> None:
    given, affine = graphs.arguments(layer), patterns.frozen_norm(norm, constants)
    if not affine or any(x not in constants for x in layer.all_input_nodes[1:]):
        return
    (gain, offset), weight, build = affine, constants[given["weight"]], Builder(layer)
    matrices = products.as_matrices(layer, weight) * gain.view(given["groups"], -1, 1)
    weight = products.as_weight(layer, matrices, weight)
    bias = constants[given["bias"]] if given["bias"] else torch.zeros_like(gain)
    graphs.set_arguments(layer, weight=build.constant(weight), bias=build.constant(bias * gain + offset))
    Builder(norm).replace(layer)
