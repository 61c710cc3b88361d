"""Gives Q and DQ to the nodes that passes have added to a graph which came quantized, without changing any code.

That can be done where a layer has become one layer and moves. A move has the encoding of what it moves, the layer has
that of its old result, and its weights are the old codes in another order. A second layer would need a range of its
own, and only calibration could give one.
"""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, patterns, pointwise, qdq, rewrite
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import compounds, reductions

_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")
_NEED_CALIBRATION = (
    "batch_norm",
    "group_norm",
    "layer_norm",
    "linalg_vector_norm",
    "var",
    "log_softmax",
    "div",
    "einsum",
)
"""A quantizer splits these into operators that each need a range."""


def complete(module: GraphModule, old: Container[Node]) -> list[Node]:
    """Quantizes the new nodes, and returns those for which there is no exact way."""
    added = [node for node in graphs.calls(module) if node not in old and graphs.is_float(node)]
    inexact = [node for node in added if not _complete(node, module)]
    module.graph.eliminate_dead_code()
    rewrite.fill_values(module)
    module.recompile()
    return inexact


def annotate(module: GraphModule, known: Container[Any], features: Container[str]) -> None:
    """Marks what lies between DQs and Qs in a graph that none of Arm's quantizers made, if the backend knows it."""
    if any(map(patterns.is_annotated, graphs.calls(module))):
        return
    is_tosa = "tosa-delegate" in features

    def mark(nodes: Iterable[Node]) -> None:
        for node in (x for x in nodes if _has_integer_form(x, is_tosa)):
            if graphs.is_float(node) and not (qdq.is_conversion(node) or graphs.mutates(node)):
                _requantize_first(node)
                _complete(node, module)

    mark(filter(graphs.moves_data, graphs.calls(module)))  # so that a DQ comes before each of the calls below
    if "integer-only" in features:
        reductions.as_layers(module)
        compounds.split(module)
        if not is_tosa:
            compounds.requantize_softmax(module)
        for layer in graphs.calls(module, *patterns.WEIGHTED):
            _round_bias(layer, module)
    mark(x for x in graphs.calls(module) if x.target in known or graphs.moves_data(x) or graphs.is_call(x, "softmax"))
    for shared in filter(qdq.is_dequantize, graphs.calls(module)):  # a partition takes in the DQs before it
        for user in list(shared.users)[1:]:
            user.replace_input_with(shared, Builder(user, like=shared)(shared.target, *shared.args, **shared.kwargs))
    module.graph.eliminate_dead_code()
    module.recompile()


def _has_integer_form(node: Node, is_tosa: bool) -> bool:
    """A function of one 8-bit tensor is left for a table. Only TOSA has 16 bits, and those without a zero point."""
    beside = [qdq.encoding(x) for x in (*node.all_input_nodes, *node.users) if qdq.has_encoding(x)]
    wide = [x for x in beside if x.dtype == torch.int16]
    if graphs.is_call(node, *_NEED_CALIBRATION) or any(x.zero_point or not is_tosa for x in wide):
        return False
    if graphs.is_call(node, "add", "sub", "mul"):
        return isinstance(node.args[1], Node)  # a number has no codes
    is_function = pointwise.is_pointwise(node, ()) and len(node.all_input_nodes) == 1
    return bool(wide or not is_function or _keeps_codes(node) or graphs.clamp_bounds(node))


def _requantize_first(node: Node) -> None:
    """A move or a clamp cannot change the encoding. It commutes with rounding, so that can be done before it."""
    after = {qdq.encoding(x) if qdq.has_encoding(x) else None for x in node.users}
    if (_keeps_codes(node) or graphs.clamp_bounds(node)) and len(after) == 1 and (encoding := after.pop()):
        for operand in filter(qdq.has_encoding, node.all_input_nodes):
            if qdq.is_dequantize(operand) and qdq.encoding(operand) != encoding:
                build = Builder(node)
                node.replace_input_with(operand, build.dequantize(build.quantize(operand, encoding), encoding))


def _round_bias(layer: Node, module: GraphModule) -> None:
    """An integer kernel adds its bias to its sums, whether or not the graph says so."""
    source, weight, bias = (graphs.arguments(layer)[name] for name in ("input", "weight", "bias"))
    if bias and bias.op == "get_attr" and qdq.has_encoding(source) and qdq.is_dequantize(weight):
        steps = weight.args[1]
        scales = graphs.attribute(module, steps) if isinstance(steps, Node) else torch.tensor([steps])
        scales, values = scales.double() * qdq.encoding(source).scale, graphs.attribute(module, bias).double()
        if len(scales) in (1, len(values)) and (values / scales).abs().max() < 2**31:
            layer.replace_input_with(bias, _dequantized(Builder(layer), values, scales, torch.int32))


def _complete(node: Node, module: GraphModule) -> bool:
    if not (operands := list(filter(graphs.is_float, node.all_input_nodes))):
        return False
    if graphs.is_call(node, *_WEIGHTED) and qdq.has_encoding(operands[0]):
        _quantize_weights(node, module)
        operands = list(filter(graphs.is_float, node.all_input_nodes))
    is_fused = graphs.clamp_bounds(node) and patterns.is_annotated(operands[0])
    if not (is_fused or all(map(qdq.is_dequantize, operands))):
        return graphs.moves_data(node) and not any(map(qdq.is_dequantize, operands))  # among float operators
    if _keeps_codes(node):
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


def _keeps_codes(node: Node) -> bool:
    return graphs.moves_data(node) or graphs.is_call(node, "max_pool2d", "amax", "amin")


def _encodings_after(node: Node) -> set[Encoding | None]:
    """Collects the encoding of each Q that a result reaches past what commutes with rounding, and else None."""
    found: set[Encoding | None] = set()
    for user in node.users:
        if qdq.has_encoding(user):
            found.add(qdq.encoding(user))
        elif _keeps_codes(user) or graphs.clamp_bounds(user):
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
    layer.replace_input_with(nodes[0], _dequantized(build, weight, scales, torch.int8))
    if bias:
        layer.replace_input_with(nodes[1], _dequantized(build, bias[0], scales * step, torch.int32))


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


def _dequantized(build: Builder, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Node:
    return build.dequantized((values / scales.view(-1, *[1] * (values.dim() - 1))).round().to(dtype), scales)
