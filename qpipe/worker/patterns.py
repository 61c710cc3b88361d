"""Patterns in a quantized graph that both a check and a fix look for."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule, Node

from qpipe.worker import graphs


def unfused_activations(module: GraphModule) -> Iterator[tuple[Node, Node]]:
    """Each clamp that has no Q before it and whose Q does not do the clamping, with that Q.

    Backends fold such a clamp into the operator before it, trusting the output's range to do its work.
    """
    for node in graphs.calls(module):
        bounds = graphs.clamp_bounds(node)
        if not bounds or not graphs.is_float(node) or not _computes_on_codes(graphs.source(node)):
            continue
        for quantize in filter(graphs.is_quantize, node.users):
            parameters: Any = quantize.args
            (low, high), half_step = graphs.quantized_range(quantize), parameters[1] / 2
            if low < bounds[0] - half_step or high > bounds[1] + half_step:
                yield node, quantize
                break


def _computes_on_codes(node: Node) -> bool:
    inputs = [x for x in node.all_input_nodes if graphs.is_float(x) and x.op != "get_attr"]
    return node.op == "call_function" and bool(inputs) and all(map(graphs.is_dequantize, inputs))


def float_islands(module: GraphModule, stays_float: Callable[[Node], bool]) -> Iterator[Node]:
    """Data movement in float, where only Q, DQ and the program's own edges surround it."""
    fixed = graphs.constants(module)

    def is_quantized(node: Node) -> bool:
        inputs = [x for x in node.all_input_nodes if graphs.is_float(x)]
        if graphs.is_call(node, "getitem"):
            return is_quantized(inputs[0])
        results = [user for item in node.users for user in (item.users if graphs.is_call(item, "getitem") else [item])]
        return all(map(graphs.is_dequantize, inputs)) and all(map(graphs.is_quantize, results))

    moves = [node for node in graphs.calls(module) if graphs.moves_data(node) and graphs.is_float(node)]
    floating = {node for node in moves if node not in fixed and not graphs.mutates(node) and not is_quantized(node)}

    def neighbours(node: Node) -> list[Node]:
        return [*filter(graphs.is_float, node.all_input_nodes), *node.users] if node in floating else []

    for node in moves:
        if node in floating and not graphs.is_call(node, "getitem"):
            around = [other for other in graphs.reachable(node, neighbours) if other not in fixed]
            edges = [other for other in around if other not in floating and other.op == "call_function"]
            if edges and all(map(_is_conversion, edges)) and not any(map(stays_float, around)):
                yield node


def _is_conversion(node: Node) -> bool:
    return graphs.is_quantize(node) or graphs.is_dequantize(node)
