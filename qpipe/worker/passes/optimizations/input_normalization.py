import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix, Repaired
from qpipe.worker.ir import eager, graphs, patterns
from qpipe.worker.ir.input_chain import InputChain
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten
_MOST_UNEVEN = 2
"""This limits the largest gain over the smallest. Weights share a scale across input channels, so it costs one bit."""
_MOST_OFFSET = 4
"""This limits the offset over the largest normalised value, since it multiplies a weight's rounding error too."""
_LANES = 16
_WIDEST = 96
"""The channels of the depthwise layer are a multiple of the first where they can be, and at most the second."""


class InputNormalization(Fix):
    """Folds a gain and an offset for each channel of an input into the weights and the bias of the first layer.

    That is what `interface` asks for with `mean` and `std`, and what a model does itself with `(x / 255 - mean) / std`
    or a batch norm. On the NPU, such arithmetic over three channels can take many times the layer's cycles.

    A padded convolution cannot take an offset in. It has to pad with the pixel that normalises to zero, which is
    another in each channel, and a kernel has one value to pad with. There one depthwise layer normalises the input. On
    the NPU, `input-layer` joins that with the input's transpose or its conversion from `uint8`.
    """

    name = "input-normalization"
    kind = "optimization"
    requires = ("integer-only",)
    satisfies = "budget"
    before = ("matrix-product", "volume-layer")  # while the first layer is still one call

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        for node in module.graph.find_nodes(op="placeholder"):
            chain = InputChain.after(node, constants := Constants(module))
            behind = [_layer_behind(reader, constants) for reader in graphs.users(chain.end)]
            if not (chain.computes and behind and all(behind)):
                continue
            layers = list(filter(None, behind))
            axes = {-1 if graphs.is_call(layer, "linear") else 1 for layer in layers}
            gain, offset = (_by_channel(values, max(axes)) for values in chain.affine_map(constants))
            if any(map(context.stays_float, (*chain.calls, *layers))):
                yield Declined(chain.end, "the spec keeps it in float")
            elif gain is None or offset is None or len(axes) > 1:
                yield Declined(chain.end, "it is not the same at every position")
            elif not (why := _cannot_fold(module, chain.end, layers, gain, offset, context)):
                yield from layers
                for layer in layers:
                    _fold(layer, gain, offset, constants)
                chain.replace(chain.without_arithmetic())
            elif axes == {1}:
                yield Repaired(chain.end, f"it is a depthwise layer, since {why}")
                chain.replace(_depthwise(Builder(chain.end), chain.without_arithmetic(), gain, offset))
            else:
                yield Declined(chain.end, why)


def _layer_behind(reader: Node, constants: Constants) -> Node | None:
    """Finds the convolution or linear layer that is this reader, or that it pads for."""
    is_pad = graphs.is_call(reader, "pad", "constant_pad_nd") and len(reader.users) == 1
    layer = next(iter(reader.users)) if is_pad else reader
    if not graphs.is_call(layer, "conv1d", "conv2d", "linear"):
        return None
    source, *parameters = layer.all_input_nodes
    if source in constants or not parameters or not all(x in constants for x in parameters):
        return None
    rank = len(graphs.shape(parameters[0]))
    if graphs.is_call(layer, "linear"):
        return layer if rank == 2 and not is_pad else None
    keeps_channels = not is_pad or len(graphs.arguments(reader)["pad"]) <= 2 * (rank - 2)
    return layer if keeps_channels and len(graphs.shape(layer)) == rank else None


def _by_channel(values: Tensor, axis: int) -> Tensor | None:
    rows = values.movedim(axis, 0).reshape(values.shape[axis], -1)
    return rows[:, 0] if (rows == rows[:, :1]).all() else None


def _cannot_fold(
    module: GraphModule, normalized: Node, layers: list[Node], gain: Tensor, offset: Tensor, context: Context
) -> str | None:
    paddings = {value for layer in layers for value in _paddings(layer, normalized)}
    if any(paddings) or (paddings and offset.any()):
        return "the first layer pads"
    if not 0 < gain.abs().max() <= _MOST_UNEVEN * gain.abs().min():
        return "its gains are too uneven for one scale of weights"
    results = eager.run(eager.revealing(module, [normalized]), context.samples())
    if all(offset.abs().max() > _MOST_OFFSET * x.abs().max() for (x,) in results):
        return "its offset is too large for rounded weights"
    return None


def _paddings(layer: Node, normalized: Node) -> Iterator[float]:
    """Yields the constants that a layer pads with. Padding with the image's own values commutes with normalising."""
    if (pad := graphs.source(layer)) is not normalized and patterns.is_constant_pad(pad):
        yield graphs.arguments(pad)["value"] or 0.0
    own = graphs.arguments(layer).get("padding", "valid")
    if own == "same" or (own != "valid" and any(graphs.per_axis(own, 1))):
        yield 0.0


def _fold(layer: Node, gain: Tensor, offset: Tensor, constants: Constants) -> None:
    given, build = graphs.arguments(layer), Builder(layer)
    weight, groups = constants[given["weight"]].double(), given.get("groups", 1)

    def times_weight(values: Tensor) -> Tensor:
        rows = values.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
        product: Tensor = weight * rows.view(*rows.shape, *[1] * (weight.dim() - 2))
        return product

    graphs.set_arguments(layer, weight=build.parameter(times_weight(gain).float()))
    if offset.any():
        bias = times_weight(offset).flatten(1).sum(1) + (constants[given["bias"]] if given["bias"] else 0)
        graphs.set_arguments(layer, bias=build.parameter(bias.float()))


def _depthwise(build: Builder, raw: Node, gain: Tensor, offset: Tensor) -> Node:
    """Normalises several pixels at a time, so that no lane is idle. The transposes cancel with a backend's own."""
    batch, channels, *sizes = graphs.shape(raw)
    rank, pixels = len(sizes) + 2, math.prod(sizes)
    counts = [count for count in range(1, max(_WIDEST // channels, 1) + 1) if pixels % count == 0]
    count = max(counts, key=lambda count: (count * channels / math.ceil(count * channels / _LANES), -count))
    rows = math.gcd(sizes[0], pixels // count) if len(sizes) > 1 else 1
    wide = build(aten.permute.default, raw, [0, *range(2, rank), 1])
    wide = build(aten.reshape.default, wide, [batch, rows, pixels // count // rows, count * channels])
    weight = build.parameter(gain.repeat(count).view(-1, 1, 1, 1).float())
    bias = build.parameter(offset.repeat(count).float())
    result = build(aten.permute.default, wide, [0, 3, 1, 2])
    result = build(aten.conv2d.default, result, weight, bias, [1, 1], [0, 0], [1, 1], count * channels)
    result = build(aten.reshape.default, build(aten.permute.default, result, [0, 2, 3, 1]), [batch, *sizes, channels])
    return build(aten.permute.default, result, [0, rank - 1, *range(1, rank - 1)])
