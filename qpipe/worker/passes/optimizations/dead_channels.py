import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.analysis import bounds
from qpipe.worker.analysis.bounds import Bounds
from qpipe.worker.ir import graphs, qdq, rewrite
from qpipe.worker.ir.coded import Coded
from qpipe.worker.ir.rewrite import Constants

_LAYERS = ("conv1d", "conv2d", "linear")
_POOLS = ("avg_pool1d", "avg_pool2d", "adaptive_avg_pool2d", "max_pool2d")
_ACTIVATIONS = ("hardswish", "hardsigmoid", "silu", "gelu", "sigmoid", "tanh", "leaky_relu", "dropout")
_FEWEST = 2
"""With one channel, backends take a convolution for a depthwise one."""


class DeadChannels(Fix):
    """Removes the channels of a layer that give one value for every input, or whose weights in the next layer are 0.

    Training with weight decay leaves many such. They are found from the quantized weights alone, by the least and the
    most that each value can be. A constant goes into the next layer's bias, so no output changes.
    """

    name = "dead-channels"
    kind = "optimization"
    point = "coded"
    requires = ("integer-only",)
    satisfies = "budget"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        constants = Constants(module)
        layers = [node for node in graphs.calls(module, *_LAYERS) if _mixes_channels(node, constants)]
        spans = [span for layer in layers if (span := _Span.after(layer, constants))]
        known = bounds.find(module, constants) if spans else {}
        for span in reversed(spans):  # a layer that loses rows reads fewer channels
            is_live = span.live_channels(known, constants)
            is_live[is_live.logical_not().nonzero()[: max(_FEWEST - int(is_live.sum()), 0)]] = True
            if not is_live.all():
                yield Repaired(span.layer, f"{int(is_live.sum())} of {len(is_live)} channels are left")
                span.keep(is_live, known, constants)
                rewrite.refresh_values(module, [span.layer, *span.between])
                constants = Constants(module)


def _is_quantized(layer: Node, constants: Constants) -> bool:
    given = graphs.arguments(layer)
    reads_codes = qdq.is_dequantize(given["input"]) and qdq.has_encoding(given["input"])
    return reads_codes and all(Coded.behind(x, constants) for x in (given["weight"], given["bias"]) if x)


def _parameters(layer: Node, constants: Constants) -> tuple[Coded, Coded | None]:
    weight, bias = (Coded.behind(graphs.arguments(layer)[key], constants) for key in ("weight", "bias"))
    assert weight
    return weight, bias


def _mixes_channels(layer: Node, constants: Constants) -> bool:
    """Tells whether a layer is quantized, has its channels on axis 1, and reads them all for each result."""
    is_plain = _is_quantized(layer, constants) and graphs.arguments(layer).get("groups", 1) == 1
    return is_plain and len(graphs.shape(layer)) == len(graphs.shape(graphs.arguments(layer)["weight"]))


def _keeps_channels(node: Node, source: Node, constants: Constants) -> bool:
    if node.op != "call_function" or [x for x in node.all_input_nodes if x not in constants] != [source]:
        return False
    rank = len(graphs.shape(source))
    if graphs.is_call(node, "conv1d", "conv2d"):
        is_depthwise = graphs.arguments(node)["groups"] == graphs.shape(source)[1] == graphs.shape(node)[1]
        return is_depthwise and _is_quantized(node, constants)
    if graphs.is_call(node, "pad", "constant_pad_nd"):
        return len(graphs.arguments(node)["pad"]) <= 2 * (rank - 2)
    if graphs.is_call(node, "mean"):
        axes = graphs.arguments(node).get("dim") or []
        return bool(axes) and all(axis % rank > 1 for axis in axes)
    if graphs.is_call(node, *_POOLS):
        return rank == (3 if graphs.is_call(node, "avg_pool1d") else 4)
    if graphs.is_call(node, "flatten", "view", "reshape", "squeeze", "unsqueeze"):
        before, after = graphs.shape(source), graphs.shape(node)
        return before[:2] == after[:2] or after == [before[0], math.prod(before[1:])]
    return qdq.has_encoding(node) or bool(graphs.clamp_bounds(node)) or graphs.is_call(node, *_ACTIVATIONS)


@dataclass
class _Span:
    """Follows a layer's channels through all that keeps them apart, to the layers that mix them again."""

    layer: Node
    between: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)

    @classmethod
    def after(cls, layer: Node, constants: Constants) -> "_Span | None":
        span, pending, channels = cls(layer), [layer], graphs.shape(layer)[1]
        for source in pending:
            for user in source.users:
                if graphs.is_call(user, *_LAYERS) and _mixes_channels(user, constants) and user.args[0] is source:
                    span.readers.append(user)
                elif _keeps_channels(user, source, constants):
                    pending.append(user)
                else:
                    return None
        span.between = pending[1:]
        is_whole = all(graphs.shape(x)[1] == channels for x in span.between if len(graphs.shape(x)) > 2)
        return span if span.readers and is_whole else None

    def live_channels(self, known: dict[Node, Bounds], constants: Constants) -> Tensor:
        channels = graphs.shape(self.layer)[1]
        is_live = torch.zeros(channels, dtype=torch.bool)
        for reader in self.readers:
            weight = _parameters(reader, constants)[0].codes
            is_read = weight.reshape(len(weight), channels, -1).any(2).any(0).bool()
            is_live |= is_read & _steps_if_foldable(reader, channels, known, constants).isnan()
        return is_live

    def keep(self, is_live: Tensor, known: dict[Node, Bounds], constants: Constants) -> None:
        channels = len(is_live)
        for reader in self.readers:
            weight, bias = _parameters(reader, constants)
            by_channel = weight.codes.reshape(len(weight.codes), channels, -1)
            steps = _steps_if_foldable(reader, channels, known, constants).nan_to_num().long()
            if bias and (added := by_channel.long().sum(2)[:, ~is_live] @ steps[~is_live]).any():
                bias.put(reader, (bias.codes + added).to(bias.codes.dtype))
            weight.put(reader, by_channel[:, is_live].reshape(len(by_channel), -1, *weight.codes.shape[2:]))
        for node in (self.layer, *self.between):
            if graphs.is_call(node, *_LAYERS):
                for parameter in filter(None, _parameters(node, constants)):
                    parameter.put(node, parameter.codes[is_live], is_live)
                if node is not self.layer:
                    graphs.set_arguments(node, groups=int(is_live.sum()))
            elif graphs.is_call(node, "view", "reshape"):
                batch, size, *others = graphs.shape(node)
                node.update_arg(1, [batch, size // channels * int(is_live.sum()), *others])


def _steps_if_foldable(reader: Node, channels: int, known: dict[Node, Bounds], constants: Constants) -> Tensor:
    """Tells how many quantization steps from zero each input channel always is, or NaN if the layer has to read it."""
    source = graphs.source(reader)
    scale, (weight, bias) = qdq.encoding(source).scale, _parameters(reader, constants)
    low, high = ((x / scale).round().reshape(len(x), channels, -1) for x in known[source])
    least, most = low.amin((0, 2)), high.amax((0, 2))
    padding = graphs.arguments(reader).get("padding", 0)
    pads = isinstance(padding, str) or any(graphs.per_axis(padding, 1))
    in_sums = bias and torch.allclose(bias.scales.double(), weight.scales.double() * scale, 1e-5, 0)
    return torch.where((least == most) & ((least == 0) | bool(in_sums and not pads)), least, torch.nan)
