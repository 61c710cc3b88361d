"""Finds the end of a graph: its last layers, and the calls between those and the float outputs."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import detection, graphs, origins, patterns, pointwise, products
from qpipe.worker.quantize import observers

_WEIGHTLESS = (
    "mean",
    "sum",
    "amax",
    "amin",
    "avg_pool",
    "max_pool",
    "adaptive_",
    "upsample_",
    "softmax",
    "log_softmax",
)


@dataclass(frozen=True)
class OutputTail:
    """Holds the calls that lead to some outputs element by element, and to no others."""

    outputs: list[int]
    calls: list[Node]
    sources: list[Node]
    """The calls or the outputs take these computed tensors."""
    layers: dict[Node, Node]
    """This has the convolution or linear layer that gives each source."""


def find(module: GraphModule, *, wide: bool) -> list[OutputTail]:
    """A `wide` tail also reaches back through pools, resizes and softmaxes, and has at least one of those."""
    fixed, results = graphs.constants(module), set(observers.float_ports(module).outputs) - detection.chosen(module)
    inside: set[Node] = set()

    def is_last(node: Node) -> bool:
        return all(x in inside or (x.op == "output" and node in results) for x in graphs.users(node))

    for node in reversed(graphs.calls(module)):
        if node.users and node not in fixed and is_last(node) and _may_join(node, wide):
            inside.add(node)

    def neighbours(node: Node) -> list[Node]:
        inputs = [x for x in node.all_input_nodes if x not in fixed] if node in inside else []
        return [*inputs, *(x for x in node.users if x in inside)]

    tails, waiting = [], {at: node for at, node in enumerate(graphs.outputs(module)) if node in results}
    while waiting:
        nodes = set(graphs.reachable(next(iter(waiting.values())), neighbours))
        sources = [x for x in sorted(nodes - inside) if isinstance(graphs.value(x), Tensor) and graphs.is_float(x)]
        layers = {x: layer for x in sources if (layer := _layer(x, fixed)) and (is_last(x) or layer is x)}
        tails.append(
            OutputTail([at for at, x in waiting.items() if x in nodes], sorted(nodes & inside), sources, layers)
        )
        waiting = {at: x for at, x in waiting.items() if x not in nodes}
    if wide:
        return [tail for tail in tails if not all(_may_join(x, wide=False) for x in tail.calls)]
    return [tail for tail in tails if tail.calls or tail.layers]


def _may_join(node: Node, wide: bool) -> bool:
    if not graphs.is_float(node) or not all(map(graphs.is_float, node.all_input_nodes)):
        return False
    if graphs.mutates(node) and graphs.storage(node).op != "call_function":
        return False
    if graphs.is_call(node, "getitem"):
        return graphs.moves_data(graphs.source(node))
    if wide and (origin := origins.of(node)) and origin.op.startswith(_WEIGHTLESS):  # whatever it is lowered to
        return True
    return graphs.moves_data(node) or pointwise.is_pointwise(node, ())


def _layer(result: Node, fixed: Container[Node]) -> Node | None:
    """Finds the layer that gives a tensor, by itself or through a batch norm that will be folded into it."""
    is_normed = result.target is torch.ops.aten.batch_norm.default and len(graphs.source(result).users) == 1
    layer = graphs.source(result) if is_normed else result
    has_fixed_weights = all(x in fixed for node in (layer, result) for x in node.all_input_nodes[1:])
    return layer if graphs.is_call(layer, *products.NAMES) and has_fixed_weights else None


def channel_axis(result: Node) -> int:
    """Gives the channel axis of a last layer's result, from the end, since a convolution may have no batch axis."""
    layer = graphs.source(result) if patterns.is_norm(result) else result
    return -1 if graphs.is_call(layer, "linear") else 1 - len(graphs.shape(graphs.arguments(layer)["weight"]))


def by_channel(values: Tensor, result: Node) -> Tensor:
    """Reshapes one value for each channel so that it broadcasts over a result."""
    return values.reshape(-1, *[1] * (-channel_axis(result) - 1))
