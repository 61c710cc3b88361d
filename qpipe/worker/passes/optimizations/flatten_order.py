from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.coded import Coded
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.quantize import layouts

_CHANNELS_LAST = ("conv1d", "conv2d", "avg_pool2d", "max_pool2d", "adaptive_avg_pool2d")
_BESIDE = ("dropout", "hardswish", "silu", "gelu", "sigmoid", "tanh", "leaky_relu", "add")


class FlattenOrder(Fix):
    """Cancels the transpose between the last convolution and a linear layer, by putting its weights in the other order.

    Convolutions and pools give their results with the channels last, and `flatten` wants them first.
    """

    name = "flatten-order"
    kind = "optimization"
    point = "coded"
    requires = ("microcontroller",)
    satisfies = "budget"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        constants = Constants(module)
        for flatten in graphs.calls(module, "flatten", "view", "reshape"):
            image = graphs.source(flatten)
            if not (qdq.is_dequantize(image) and qdq.has_encoding(image) and _comes_channels_last(image)):
                continue
            batch, channels, *sizes = graphs.shape(image)
            if channels == 1 or max(sizes) == 1 or graphs.shape(flatten) != [batch, graphs.value(image)[0].numel()]:
                continue
            weights = {layer: _weight(layer, constants) for layer in _readers(flatten)}
            if weights and all(weights.values()):
                yield flatten
                for layer, weight in weights.items():
                    assert weight
                    weight.put(layer, weight.codes.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1))
                build, order = Builder(flatten), [0, *range(2, len(sizes) + 2), 1]
                turned = layouts.transposed(build, graphs.source(image), order, image)
                arguments = build(image.target, turned, *image.args[1:]), graphs.shape(flatten)
                flatten.target, flatten.args, flatten.kwargs = torch.ops.aten.reshape.default, arguments, {}


def _comes_channels_last(node: Node) -> bool:
    if qdq.has_encoding(node) or graphs.clamp_bounds(node) or graphs.is_call(node, *_BESIDE):
        return _comes_channels_last(graphs.source(node))
    rank = 3 if graphs.is_call(node, "conv1d") else 4
    return graphs.is_call(node, *_CHANNELS_LAST) and len(graphs.shape(node)) == rank


def _readers(node: Node) -> Iterator[Node]:
    """Yields a tensor's readers, past the calls that treat all elements alike."""
    for user in node.users:
        if qdq.has_encoding(user) or graphs.clamp_bounds(user) or graphs.is_call(user, "dropout"):
            yield from _readers(user)
        else:
            yield user


def _weight(layer: Node, constants: Constants) -> Coded | None:
    return Coded.behind(layer.args[1], constants) if graphs.is_call(layer, "linear") else None
