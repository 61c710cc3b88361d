"""Turns the means, sums and average pools of a graph that came quantized into layers whose weights are all 1.

A target's pool keeps the scale of its input, and its sum needs ranges that only calibration could give. A layer adds
the codes up and scales the result once, as the kernels of TFLite and onnxruntime do.
"""

import math

import torch
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


def as_layers(module: GraphModule) -> None:
    for node in graphs.calls(module, "mean", "sum", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool2d"):
        if qdq.has_encoding(graphs.source(node)) and all(map(qdq.has_encoding, node.users)):
            build = Builder(node)
            if result := _pool(build, node) if graphs.is_call(node, "avg_pool2d") else _reduction(build, node):
                build.replace(result)


def _changes_encoding(node: Node) -> bool:
    beside = filter(qdq.has_encoding, (graphs.source(node), *node.users))
    return len(set(map(qdq.encoding, beside))) > 1


def _ones(build: Builder, shape: list[int], factor: float) -> Node:
    return build.dequantized(torch.ones(shape, dtype=torch.int8), torch.tensor([factor], dtype=torch.float64))


def _pool(build: Builder, node: Node) -> Node | None:
    given, channels = graphs.arguments(node), graphs.shape(node)[-3]
    kernel, padding = (graphs.per_axis(given[name], 2) for name in ("kernel_size", "padding"))
    has_one_divisor = (given["count_include_pad"] or not any(padding)) and not given["ceil_mode"]
    if not (_changes_encoding(node) and has_one_divisor and len(graphs.shape(node)) == 4):
        return None
    weight = _ones(build, [channels, 1, *kernel], 1 / (given["divisor_override"] or math.prod(kernel)))
    strides = graphs.per_axis(given["stride"] or kernel, 2)
    return build(aten.conv2d.default, graphs.source(node), weight, None, strides, padding, [1, 1], channels)


def _reduction(build: Builder, node: Node) -> Node | None:
    given, source = graphs.arguments(node), graphs.source(node)
    rank = len(shape := graphs.shape(source))
    if pooled := given.get("output_size"):
        if max(pooled) > 1:
            return None
        given["dim"] = range(rank - len(pooled), rank)
    axes = sorted(axis % rank for axis in given.get("dim") or range(rank))
    kept, count = [axis for axis in range(rank) if axis not in axes], math.prod(shape[axis] for axis in axes)
    factor = 1 if graphs.is_call(node, "sum") else 1 / count
    if axes == [rank - 1] and rank < 4:
        return build.reshape(build(aten.linear.default, source, _ones(build, [1, count], factor)), graphs.shape(node))
    channels, window = math.prod(shape) // count, shape[2:] if axes == [2, 3] and rank == 4 else [count, 1]
    turned = source if kept + axes == sorted(kept + axes) else build(aten.permute.default, source, kept + axes)
    image, weight = build.reshape(turned, [1, channels, *window]), _ones(build, [channels, 1, *window], factor)
    sums = build(aten.conv2d.default, image, weight, None, [1, 1], [0, 0], [1, 1], channels)
    return build.reshape(sums, graphs.shape(node))
