"""Traces decompositions, which are plain PyTorch functions that compute an operator from simpler ones.

A decomposition takes the operator's first argument, and then those others that it names. A tensor that depends on no
input comes as a `Parameter` with its real value, and whatever is computed from those alone becomes a constant.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Parameter

from qpipe.facts.dataflow import Product
from qpipe.worker.ir import graphs, sizes
from qpipe.worker.ir.rewrite import Constants

Decomposition = Callable[..., Any]


class Refused(Exception):
    """Says why a decomposition does not hold for these arguments, or would be too large."""


def is_constant(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter)


@dataclass(frozen=True)
class Opened:
    """Stands for PyTorch's own decomposition of a composite operator."""

    operator: Any

    def __call__(self, first: Any, **others: Any) -> Any:
        return self.operator(first, **others)


def trace(decomposition: Decomposition, node: Node, constants: Constants) -> tuple[GraphModule, list[Node]]:
    """Gives the decomposition of one call as a graph, and the nodes that are its inputs."""
    variables = [x for x in node.all_input_nodes if x not in constants]
    if not all(sizes.is_fixed(graphs.value(x)) for x in variables):
        raise Refused("its sizes vary")
    known: dict[Node, Tensor] = {x: Parameter(constants[x], False) for x in node.all_input_nodes if x in constants}
    (_, first), *others = graphs.arguments(node).items()
    names = inspect.signature(decomposition).parameters
    takes_all = any(x.kind is x.VAR_KEYWORD for x in names.values())
    named = {name: value for name, value in others if takes_all or name in names}

    def call(*tensors: Tensor) -> Any:
        given = known | dict(zip(variables, tensors, strict=True))
        return decomposition(map_arg(first, given.get), **map_arg(named, given.get))

    examples = [torch.zeros(x.shape, dtype=x.dtype) for x in map(graphs.value, variables)]
    # Before dispatch, a layer is still one call. The private flag lets it look at the values of its constants.
    tracer = make_fx(call, pre_dispatch=not isinstance(decomposition, Opened), _error_on_data_dependent_ops=False)
    return folded(tracer(*examples)), variables


def folded(traced: GraphModule) -> GraphModule:
    """Computes whatever does not depend on the inputs, and makes each view independent of strides."""
    values: dict[Node, Any] = {}
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            values[node] = graphs.attribute(traced, node)
        elif node.op == "call_function" and all(x in values for x in node.all_input_nodes):
            values[node] = graphs.evaluate(node, values.get)
        elif graphs.is_call(node, "view", "unsafe_view"):
            node.target = torch.ops.aten.reshape.default
        elif graphs.is_call(node, "clone"):
            node.replace_all_uses_with(graphs.source(node))
    for node, value in reversed(values.items()):
        if node.users:
            traced.register_buffer(name := f"folded_{node.name}", value.detach())
            node.op, node.target, node.args, node.kwargs, node.meta = "get_attr", name, (), {}, {"val": value}
        else:
            traced.graph.erase_node(node)
    traced.graph.eliminate_dead_code()
    return traced


@dataclass(frozen=True)
class Cost:
    operators: int
    weights: int
    products: int
    """This counts the multiplications in convolutions and linear layers."""

    @classmethod
    def of(cls, nodes: list[Node], constants: Constants) -> Self:
        calls = [node for node in nodes if node not in constants]
        weights = {x for node in calls for x in node.all_input_nodes if x in constants and graphs.is_float(x)}
        return cls(len(calls), sum(math.prod(graphs.shape(x)) for x in weights), sum(map(_products, calls)))


def _products(node: Node) -> int:
    is_transposed = graphs.is_call(node, "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
    if not (is_transposed or graphs.is_call(node, "linear", "conv1d", "conv2d", "conv3d")):
        return 0
    source, weight, result = map(graphs.shape, (graphs.source(node), graphs.arguments(node)["weight"], node))
    if graphs.is_call(node, "linear"):
        return Product("matrix", source, weight, result).macs
    return Product("transposed" if is_transposed else "convolution", source, weight, result, 1 - len(weight)).macs
