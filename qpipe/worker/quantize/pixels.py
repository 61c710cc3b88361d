"""Handles inputs that take pixels. The graph that is quantized takes them too, and normalises them itself."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts import Port
from qpipe.facts.model import QuantizeFacts
from qpipe.jobs import Artifact
from qpipe.worker.ir import eager, graphs, qdq
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import dynamic, interface, observers, ranges

aten = torch.ops.aten


def normalize(module: GraphModule, ports: Mapping[int, Port]) -> None:
    """Makes a graph of the model take pixels at these positions."""
    for index, port in ports.items():
        gain, offset = interface.pixel_map(port)
        _map_input(module, index, 1 / gain, -offset / gain)


def as_taken(x: Tensor, port: Port) -> Tensor:
    """Converts a sample for that graph. Codes cannot hold what lies outside the pixels' range."""
    values = interface.as_pixels(x, port)
    return values.clamp(0, 255) if port.mean and "float" not in port.dtype else values


def quantized_model(quantize: Artifact) -> GraphModule:
    """Loads the quantize step's graph, ready to run on samples as the model takes them."""
    module = graphs.unlift(graphs.load(quantize))
    for index, port in quantize.facts(QuantizeFacts).pixels.items():
        _map_input(module, index, *interface.pixel_map(port), like=module.graph.output_node())
    dynamic.by_rows(module)
    return eager.with_weights_dequantized(module)


def _map_input(module: GraphModule, index: int, gain: Tensor, offset: Tensor, like: Node | None = None) -> None:
    node = module.graph.find_nodes(op="placeholder")[index]
    if users := list(node.users):
        build = Builder(min(users), like=like or node)
        mapped = build(aten.add.Tensor, build(aten.mul.Tensor, node, build.constant(gain)), build.constant(offset))
        for user in users:
            user.replace_input_with(node, mapped)
        module.recompile()


def keep_whole(calibrated: GraphModule, positions: Container[int]) -> None:
    """Gives pixels a scale of 1, so that they are their own codes. A DQ of an input stands for the model's own cast."""
    for index, node in enumerate(calibrated.graph.find_nodes(op="placeholder")):
        casts = [user for user in node.users if qdq.is_dequantize(user)]
        for place in (user for source in ([node] if index in positions else casts) for user in source.users):
            observer = calibrated.get_submodule(str(place.target)) if place.op == "call_module" else None
            if observers.is_calibrated(observer) and _has_seen_pixels(observer):
                ranges.choose(observer, 0.0, 255.0)


def _has_seen_pixels(observer: Any) -> bool:
    """An observer may be shared with other tensors, and then has seen other values."""
    return bool(observer.dtype == torch.int8 and observer.min_val > -0.5 and observer.max_val < 255.5)
