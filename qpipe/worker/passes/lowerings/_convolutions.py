"""What the lowerings of convolutions share."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.passes.lowering import Lowering


class ConvolutionLowering(Lowering):
    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        """A form may end in moves, across which the quantizer folds no batch norm. So that is done first."""
        for norm in graphs.calls(module, "batch_norm"):
            layer = graphs.source(norm)
            is_convolution = graphs.schema(layer) and "groups" in graphs.arguments(layer) and len(layer.users) == 1
            if (
                is_convolution
                and self.decomposition(layer, context)
                and not any(map(context.stays_float, (layer, norm)))
            ):
                _fold(norm, layer, Constants(module))
        yield from super().apply(module, context)


def _fold(norm: Node, layer: Node, constants: Constants) -> None:
    given = graphs.arguments(layer)
    if not (affine := patterns.frozen_norm(norm, constants)) or any(
        x not in constants for x in layer.all_input_nodes[1:]
    ):
        return
    (gain, offset), weight = affine, constants[given["weight"]]
    if "output_padding" in given:  # its weights are by input channel, and then by output channel within the group
        gains = gain.reshape(given["groups"], -1).repeat_interleave(len(weight) // given["groups"], 0)
    else:
        gains = gain[:, None]
    bias = constants[given["bias"]] if given["bias"] else torch.zeros_like(gain)
    build = Builder(layer)
    given["weight"] = build.constant(weight * gains.reshape(*gains.shape, *[1] * (weight.dim() - 2)))
    given["bias"] = build.constant(bias * gain + offset)
    layer.args, layer.kwargs = tuple(given.values()), {}
    Builder(norm).replace(layer)
