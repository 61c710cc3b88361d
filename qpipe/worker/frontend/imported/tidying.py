"""Rewrites an imported graph into the form that a PyTorch model has.

Files keep channels last, or have been converted from ones that do, so each window lies between two transposes. A
transpose is moved towards the outputs until it meets its inverse.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qpipe.worker.ir import graphs, pointwise, qdq
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_ALONG_AXES = ("amax", "amin", "cat", "flip", "log_softmax", "mean", "narrow", "slice", "softmax", "sum")


def tidy(module: GraphModule) -> None:
    module.graph.eliminate_dead_code()
    written = graphs.written_buffers(module)
    for node in graphs.calls(module):
        if result := _sunk(node, written):
            Builder(node).replace(result)
    module.graph.eliminate_dead_code()
    for node in graphs.calls(module, "permute"):
        _pad_after(node)
    for node in graphs.calls(module, "add"):
        _fold_bias(node, written)
    for node in qdq.quantizers(module):  # a move's result is rounded again, which changes nothing if the move has gone
        if _has_codes_of(source := graphs.source(node), node):
            for user in list(node.users):
                user.replace_all_uses_with(source)
    module.graph.eliminate_dead_code()


def _constant(node: object, written: set[str]) -> Tensor | None:
    if not isinstance(node, Node) or node.op != "get_attr" or node.target in written:
        return None
    assert node.graph.owning_module
    value: Tensor = graphs.attribute(node.graph.owning_module, node)
    return value


def _order(node: Node) -> tuple[int, ...] | None:
    is_transpose = graphs.is_call(node, "permute")
    return tuple(axis % len(graphs.shape(node)) for axis in graphs.arguments(node)["dims"]) if is_transpose else None


def _permuted(build: Builder, node: Node, order: list[int]) -> Node:
    return node if order == sorted(order) else build(aten.permute.default, node, order)


def _sunk(node: Node, written: set[str]) -> Node | None:
    """Gives the same result from the tensors before a call's transposes."""
    variables = [x for x in node.all_input_nodes if _constant(x, written) is None]
    if len(orders := set(map(_order, variables))) != 1 or not (order := orders.pop()) or graphs.mutates(node):
        return None
    build, given, source = Builder(node), graphs.arguments(node), graphs.source(variables[0])
    if outer := _order(node):
        return _permuted(build, source, [order[axis] for axis in outer])
    if graphs.is_call(node, "reshape"):
        long = [axis for axis in order if graphs.shape(source)[axis] > 1]
        return build.reshape(source, graphs.shape(node)) if long == sorted(long) else None
    if not isinstance(graphs.value(node), Tensor) or not (changes := _axes_before(node, order)):
        return None

    def before(operand: Node) -> Node:
        if (value := _constant(operand, written)) is None:
            return graphs.source(operand)
        if not value.dim():
            return operand
        full = value.reshape([1] * (len(order) - value.dim()) + list(value.shape))
        return build.constant(full.permute([order.index(axis) for axis in range(len(order))]))

    arguments, kept = changes
    result = build.traced(lambda own: graphs.call_by_name(node, own), dict(map_arg(given, before)) | arguments)
    return _permuted(build, result, [sorted(kept).index(axis) for axis in kept])


def _axes_before(node: Node, order: tuple[int, ...]) -> tuple[dict[str, Any], list[int]] | None:
    """Gives the arguments that name axes as they were before the transpose, and the axes that the result has."""
    given, rank = graphs.arguments(node), len(order)
    if pointwise.is_pointwise(node, ()) or qdq.has_encoding(node):
        return ({}, list(order)) if len(graphs.shape(node)) == rank else None
    if _is_constant_pad(node):
        return {"pad": _amounts(node, list(map(order.index, range(rank))))}, list(order)
    named = given.get(key := "dim" if "dim" in given else "dims")
    if not graphs.is_call(node, *_ALONG_AXES) or named is None or named == []:
        return None
    axes = [order[axis] for axis in graphs.per_axis(named, 1)]
    kept = [axis for axis in order if len(graphs.shape(node)) == rank or axis not in axes]
    return {key: axes[0] if isinstance(named, int) else axes}, kept


def _is_constant_pad(node: Node) -> bool:
    return graphs.is_call(node, "pad") and graphs.arguments(node)["mode"] == "constant"


def _amounts(pad: Node, order: Sequence[int]) -> list[int]:
    """Gives a pad's amounts for a tensor that has its axes in another order."""
    given = graphs.arguments(pad)["pad"]
    pairs = [*zip(given[::2], given[1::2], strict=True), *[(0, 0)] * len(order)][: len(order)][::-1]
    amounts = [x for axis in reversed(order) for x in pairs[axis]]
    while amounts[-2:] == [0, 0]:
        amounts = amounts[:-2]
    return amounts


def _pad_after(transpose: Node) -> None:
    """Moves a pad behind the transpose that leads to a convolution, so that a backend can fold it into that."""
    padded, order = graphs.source(transpose), _order(transpose)
    pad = graphs.source(graphs.source(padded)) if qdq.is_dequantize(padded) else padded
    if not (order and _is_constant_pad(pad) and (pad is padded or _has_codes_of(graphs.source(pad), padded))):
        return
    leads_there = all(graphs.is_call(x, "conv1d", "conv2d") for x in transpose.users)
    if leads_there and len(pad.users) == len(padded.users) == 1 and not graphs.arguments(pad)["value"]:
        turned = Builder(transpose)(aten.permute.default, graphs.source(pad), list(order))
        (build := Builder(transpose, like=pad)).replace(build(aten.pad.default, turned, _amounts(pad, order)))


def _has_codes_of(node: Node, conversion: Node) -> bool:
    return qdq.is_dequantize(node) and qdq.encoding(node) == qdq.encoding(conversion)


def _fold_bias(add: Node, written: set[str]) -> None:
    """Some exporters give a layer's bias an operator of its own, which would round the result twice."""
    layer, other = sorted(add.args[:2], key=lambda x: _constant(x, written) is not None)
    if not graphs.is_call(layer, "linear", "conv1d", "conv2d", "conv3d") or (bias := _constant(other, written)) is None:
        return
    assert isinstance(layer, Node)
    shape, given = graphs.shape(layer), graphs.arguments(layer)
    axis = len(shape) - 1 if graphs.is_call(layer, "linear") else 1
    is_by_channel = bias.numel() == shape[axis] == [*[1] * len(shape), *bias.shape][axis - len(shape)]
    if is_by_channel and shape == graphs.shape(add) and len(layer.users) == 1 and not (given["bias"] or add.kwargs):
        graphs.set_arguments(layer, bias=Builder(layer).constant(bias.flatten()))
        Builder(add).replace(layer)
