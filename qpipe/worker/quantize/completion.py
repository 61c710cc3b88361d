"""Gives Q and DQ to the nodes that passes have added to a graph which came quantized, without changing any code.

That can be done where a layer has become one layer and moves. A move has the encoding of what it moves, the layer has
that of its old result, and its weights are the old codes in another order. A second layer would need a range of its
own, and only calibration could give one.
"""

from collections.abc import Container

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, patterns, qdq, rewrite
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder

_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")


def complete(module: GraphModule, old: Container[Node]) -> list[Node]:
    """Quantizes the new nodes, and returns those for which there is no exact way."""
    added = [node for node in graphs.calls(module) if node not in old and graphs.is_float(node)]
    inexact = [node for node in added if not complete_call(node, module)]
    module.graph.eliminate_dead_code()
    rewrite.fill_values(module)
    module.recompile()
    return inexact


def complete_call(node: Node, module: GraphModule) -> bool:
    """Marks a call as quantized and rounds its result, and tells whether there was an exact way to."""
    if not (operands := list(filter(graphs.is_float, node.all_input_nodes))):
        return False
    if graphs.is_call(node, *_WEIGHTED) and qdq.has_encoding(operands[0]):
        _quantize_weights(node, module)
        operands = list(filter(graphs.is_float, node.all_input_nodes))
    is_fused = graphs.clamp_bounds(node) and patterns.is_annotated(operands[0])
    if not (is_fused or all(map(qdq.is_dequantize, operands))):
        return graphs.moves_data(node) and not any(map(qdq.is_dequantize, operands))  # among float operators
    if keeps_codes(node):
        encodings = {qdq.encoding(x) if qdq.has_encoding(x) else None for x in operands}
    else:
        encodings = _encodings_after(node)
    if graphs.is_call(node, "avg_pool2d", "adaptive_avg_pool2d"):  # which cannot change the scale
        encodings |= {qdq.encoding(operands[0])}
    if len(encodings) != 1 or not (encoding := encodings.pop()):
        return False
    patterns.annotate(node)
    users = [user for user in node.users if not qdq.is_quantize(user)]
    takes_a_clamp_in = (
        graphs.is_call(node, *patterns.WEIGHTED) and len(node.users) == 1 and all(map(graphs.clamp_bounds, users))
    )
    for user in () if takes_a_clamp_in else users:
        build = Builder(user, like=node)
        user.replace_input_with(node, build.dequantize(build.quantize(node, encoding), encoding))
    return True


def keeps_codes(node: Node) -> bool:
    return graphs.moves_data(node) or graphs.is_call(node, "max_pool2d", "amax", "amin")


def _encodings_after(node: Node) -> set[Encoding | None]:
    """Collects the encoding of each Q that a result reaches past what commutes with rounding, and else None."""
    found: set[Encoding | None] = set()
    for user in node.users:
        if qdq.has_encoding(user):
            found.add(qdq.encoding(user))
        elif keeps_codes(user) or graphs.clamp_bounds(user):
            found |= _encodings_after(user)
        else:
            found.add(None)
    return found


def _quantize_weights(layer: Node, module: GraphModule) -> None:
    """Quantizes a layer's weight and bias if they are float constants that codes can hold exactly."""
    given = graphs.arguments(layer)
    nodes = [x for x in (given["weight"], given["bias"]) if x]
    if any(x.op != "get_attr" for x in nodes):
        return
    weight, *bias = (graphs.attribute(module, x).detach().double() for x in nodes)
    step = qdq.encoding(given["input"]).scale
    rows, sums = weight.flatten(1), (bias[0] if bias else torch.zeros(len(weight))).view(-1, 1) / step
    scales = _exact_scales(rows.reshape(1, -1), sums.view(1, -1))
    if scales is None and (scales := _exact_scales(rows, sums)) is None:
        return
    build = Builder(layer)
    layer.replace_input_with(nodes[0], coded_constant(build, weight, scales, torch.int8))
    if bias:
        layer.replace_input_with(nodes[1], coded_constant(build, bias[0], scales * step, torch.int32))


def _exact_scales(rows: Tensor, sums: Tensor) -> Tensor | None:
    """Finds for each row the finest scale at which it and its bias are whole numbers."""
    peaks = rows.abs().amax(1, keepdim=True)
    # A row of zeros is exact at any scale, and its bias to within a step of the sum.
    scales = torch.where(peaks > 0, torch.nan, peaks.max().clamp(min=1e-6) / 127)
    for code in range(128, 0, -1):
        codes = rows * code / peaks
        fits = scales.isnan() & _are_whole(codes) & _are_whole(sums * code / peaks) & (codes < 127.5).all(1, True)
        scales = torch.where(fits, peaks / code, scales)
        if not scales.isnan().any():
            return scales.flatten()
    return None


def _are_whole(values: Tensor) -> Tensor:
    """Allows for what single precision has lost."""
    return ((values - values.round()).abs() <= 1e-3 + 4e-7 * values.abs()).all(1, True)


def coded_constant(build: Builder, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Node:
    return build.dequantized((values / scales.view(-1, *[1] * (values.dim() - 1))).round().to(dtype), scales)
