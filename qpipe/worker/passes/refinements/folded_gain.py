import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.passes.refinements import _layers


class FoldedGain(Fix):
    """Moves a constant factor for each channel into the weights of the layer before it.

    ConvNeXt's layer scale and attention's `1 / sqrt(d)` are such factors. By itself one takes a pass over the tensor,
    and its own numbers are rounded to one scale, which leaves the small ones nothing.
    """

    name = "folded-gain"
    kind = "refinement"
    requires = ("integer-only",)
    satisfies = "quantization-error"
    after = ("output-scales",)  # which keeps some such factors in float
    before = ("pointwise-range",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        constants = Constants(module)
        for node in graphs.calls(module, "mul", "div"):
            if node in constants or node.kwargs or not graphs.is_float(node) or graphs.writes_state(node):
                continue
            operands: Any = node.args[::-1] if node.args[0] in constants and graphs.is_call(node, "mul") else node.args
            moved, factor = operands
            if moved in constants or (isinstance(factor, Node) and factor not in constants):
                continue
            layer = _layer_before(moved)
            if not layer or context.stays_float(node) or context.stays_float(layer):
                continue
            if not _layers.has_own_weights(layer, constants) or graphs.shape(moved) != graphs.shape(node):
                continue
            factors = torch.as_tensor(constants[factor] if isinstance(factor, Node) else factor).float()
            gain = _by_channel(layer, moved, 1 / factors if graphs.is_call(node, "div") else factors)
            if gain is None:
                continue
            yield node
            given, build = graphs.arguments(layer), Builder(layer)
            changed = {name: constants[given[name]] for name in ("weight", "bias") if given[name]}
            scaled = {name: build.parameter(x * gain.view(-1, *[1] * (x.dim() - 1))) for name, x in changed.items()}
            graphs.set_arguments(layer, **scaled)
            constants.add(scaled.values())
            Builder(node).replace(moved)


def _layer_before(node: Node) -> Node | None:
    """Finds the layer whose result this is, if nothing else reads that."""
    while len(node.users) == 1 and _layers.only_moves(node):
        node = graphs.source(node)
    return node if len(node.users) == 1 and graphs.is_call(node, "linear", "conv1d", "conv2d", "conv3d") else None


def _by_channel(layer: Node, moved: Node, factors: Tensor) -> Tensor | None:
    """Gives the factor of each of the layer's channels, if all its elements have the same."""
    shape, axis = graphs.shape(layer), 1 - len(graphs.shape(graphs.arguments(layer)["weight"]))
    channels = _layers.positions(layer, moved) // math.prod(shape[axis:][1:]) % shape[axis]
    gain = torch.ones(shape[axis]).index_put((channels,), factors.expand(channels.shape))
    return gain if gain.isfinite().all() and (gain[channels] == factors).all() else None
