"""Holds the passes for weights that no quantizer of ours would give, which a model may have that came quantized."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, qdq
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


def _on_codes(build: Builder, like: Node, operator: Any, *arguments: Any) -> Node:
    """Adds a move whose result has the encoding of `like`."""
    patterns.annotate(result := build(operator, *arguments))
    return build.dequantize(build.quantize(result, qdq.encoding(like)), qdq.encoding(like))


def _is_stored(dequantize: Node) -> bool:
    """A weight that the graph computes has no codes to rewrite."""
    return graphs.source(dequantize).op == "get_attr"


class ChannelLinear(Fix):
    """Makes a 1x1 convolution of a linear layer that came quantized with a scale for each channel.

    CMSIS-NN's linear kernel, as ExecuTorch calls it, has one scale for all its weights.
    """

    name = "channel-linear"
    kind = "lowering"
    point = "converted"
    targets = ("cortex-m",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in filter(patterns.is_annotated, graphs.calls(module, "linear")):
            source, weight, bias = (graphs.arguments(node)[name] for name in ("input", "weight", "bias"))
            if not (graphs.is_call(weight, "dequantize_per_channel") and _is_stored(weight)):
                continue
            yield node
            build, (user, *_) = Builder(node), node.users
            rounding = user if qdq.is_quantize(user) else next(iter(user.users))
            codes, scales = (graphs.attribute(module, x) for x in weight.args[:2])
            rows = _on_codes(build, source, aten.reshape.default, source, [-1, codes.shape[1], 1, 1])
            kernel = build.dequantized(codes[:, :, None, None], scales)
            result = _on_codes(build, rounding, aten.conv2d.default, rows, kernel, bias)
            result = _on_codes(build, rounding, aten.reshape.default, result, graphs.shape(node))
            build.replace(result)


class WeightZeroPoint(Fix):
    """Takes the zero point out of a layer's weights, as in a `uint8` model, by giving the layer each input twice.

    CMSIS-NN's weights are symmetric, and have 8 bits. Without their zero point these need 9, so each becomes the sum of
    two. The result is exact, and takes twice the multiplications.
    """

    name = "weight-zero-point"
    kind = "lowering"
    point = "converted"
    targets = ("cortex-m",)
    satisfies = "lowering-mismatch"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in filter(patterns.is_annotated, graphs.calls(module, "linear", "conv2d")):
            given = graphs.arguments(node)
            if not (qdq.has_encoding(weight := given["weight"]) and _is_stored(weight)):
                continue
            if not (encoding := qdq.encoding(weight)).zero_point:
                continue
            yield node
            build, source = Builder(node), given["input"]
            whole = graphs.attribute(module, graphs.source(weight)).int() - encoding.zero_point
            parts = [first := whole.clamp(-127, 127), (whole - first).clamp(-128, 127)]
            if given.get("groups", 1) == 1:
                axis = 1 if graphs.is_call(node, "conv2d") else -1
                twice, codes = _on_codes(build, source, aten.cat.default, [source] * 2, axis), torch.cat(parts, 1)
            else:  # each row comes twice
                (batch, channels, height, width), codes = graphs.shape(source), torch.stack(parts, 3).flatten(2, 3)
                twice = _on_codes(build, source, aten.cat.default, [source] * 2, 3)
                twice = _on_codes(build, source, aten.reshape.default, twice, [batch, channels, 2 * height, width])
                doubled = {name: graphs.per_axis(given[name], 2) for name in ("stride", "padding")}
                graphs.set_arguments(node, **{name: [2 * rows, columns] for name, (rows, columns) in doubled.items()})
            scales = torch.tensor([encoding.scale], dtype=torch.float64)
            graphs.set_arguments(node, input=twice, weight=build.dequantized(codes.to(torch.int8), scales))
