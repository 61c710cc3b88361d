"""Does for a graph that came quantized what a backend's quantizer would have done, with the scales that it has."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, patterns, pointwise, qdq
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import compounds, reductions
from qpipe.worker.quantize.completion import coded_constant, complete_call, keeps_codes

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


def annotate(module: GraphModule, known: Container[Any], features: Container[str]) -> None:
    """Marks what lies between DQs and Qs in a graph that none of Arm's quantizers made, if the backend knows it."""
    if any(map(patterns.is_annotated, graphs.calls(module))):
        return
    is_tosa = "tosa-delegate" in features

    def mark(nodes: Iterable[Node]) -> None:
        for node in (x for x in nodes if _has_integer_form(x, is_tosa)):
            if graphs.is_float(node) and not (qdq.is_conversion(node) or graphs.mutates(node)):
                _requantize_first(node)
                complete_call(node, module)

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
    return bool(wide or not is_function or keeps_codes(node) or graphs.clamp_bounds(node))


def _requantize_first(node: Node) -> None:
    """A move or a clamp cannot change the encoding. It commutes with rounding, so that can be done before it."""
    after = {qdq.encoding(x) if qdq.has_encoding(x) else None for x in node.users}
    if (keeps_codes(node) or graphs.clamp_bounds(node)) and len(after) == 1 and (encoding := after.pop()):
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
            layer.replace_input_with(bias, coded_constant(Builder(layer), values, scales, torch.int32))
