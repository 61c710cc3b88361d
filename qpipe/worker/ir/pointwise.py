"""Finds elementwise functions of one tensor, which a lookup table can compute."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.origins import op_name
from qpipe.worker.ir.rewrite import Constants

_UNTAGGED = """
    celu clone_dim_order elu floor_divide full_like hardshrink hardsigmoid hardswish leaky_relu log_sigmoid lookup
    masked_fill mish ones_like relu6 rsub selu softplus softshrink square threshold to to_dim_order type_as where
    zeros_like and or xor invert
""".split()  # noqa: SIM905 (a list would take a line a name)


def is_elementwise(node: Node) -> bool:
    """Tells whether a call works on each element by itself."""
    if not graphs.schema(node) or qdq.is_conversion(node):
        return False
    operator: Any = node.target
    name = op_name(node)
    is_special = name.startswith("special_") and not name.endswith(("softmax", "logsumexp"))
    return torch.Tag.pointwise in operator.tags or name in _UNTAGGED or is_special


def is_pointwise(node: Node, constants: Container[Node]) -> bool:
    """Tells whether a call is elementwise, and each of its constants is a single number."""
    if node in constants or not is_elementwise(node):
        return False
    return all(graphs.value(graphs.unobserved(x)).numel() == 1 for x in node.all_input_nodes if x in constants)


@dataclass(frozen=True)
class Function:
    """Holds pointwise calls whose last result is a function of one tensor."""

    argument: Node
    calls: list[Node]

    def extracted(self, constants: Constants) -> GraphModule:
        graph, numbers = Graph(), dict[str, torch.Tensor]()
        argument, copies = graph.placeholder("argument"), dict[Node, Node]()

        def copy(node: Node) -> Node:
            if node in constants and node not in copies:
                numbers[name := f"number_{len(numbers)}"] = constants[node]
                copies[node] = graph.get_attr(name)
            return copies.get(node, argument)

        for node in self.calls:
            copies[node] = graph.node_copy(node, copy)
        graph.output(copies[self.calls[-1]] if self.calls else argument)
        return GraphModule(numbers, graph)

    def of_values(self, constants: Constants) -> Callable[[torch.Tensor], torch.Tensor]:
        """Gives the function for a tensor of any shape, which the calls themselves may not take."""
        function, rank = self.extracted(constants), len(graphs.shape(self.argument))

        def compute(values: torch.Tensor) -> torch.Tensor:
            if not rank:
                return torch.stack([function(value) for value in values.clone().flatten()]).flatten()
            results: torch.Tensor = function(values.clone().reshape(*[1] * (rank - 1), -1))
            return results.flatten()

        return compute


def function_of(result: Node, is_inside: Callable[[Node], bool], constants: Container[Node]) -> Function | None:
    """Collects the calls inside that a result comes from, if they have just one argument."""
    upstream = graphs.reachable(
        result, lambda x: [y for y in x.all_input_nodes if y not in constants] if is_inside(x) else []
    )
    # Conversion gives each user a DQ of its own.
    arguments = {(x.target, *x.args) if qdq.is_dequantize(x) else x: x for x in upstream if not is_inside(x)}
    if len(arguments) != 1 or graphs.shape(argument := next(iter(arguments.values()))) != graphs.shape(result):
        return None
    return Function(argument, sorted(filter(is_inside, upstream)))


def functions(module: GraphModule, may_join: Callable[[Node], bool], constants: Container[Node]) -> Iterator[Function]:
    """Yields each longest function from one float tensor to another. They may overlap."""
    arguments: dict[Node, Node] = {}
    for node in graphs.calls(module):
        if is_pointwise(node, constants) and may_join(node):
            found = {arguments.get(x, x) for x in node.all_input_nodes if x not in constants}
            if len(found) == 1 and graphs.is_float(only := found.pop()) and graphs.shape(only) == graphs.shape(node):
                arguments[node] = only
    for node in filter(graphs.is_float, arguments):
        if _is_read_outside(node, arguments):
            function = function_of(node, arguments.__contains__, constants)
            assert function
            yield function


def _is_read_outside(node: Node, inside: Container[Node]) -> bool:
    """Tells whether anything outside reads a node's result, or a mask that is computed from it."""
    return any(x not in inside or (not graphs.is_float(x) and _is_read_outside(x, inside)) for x in graphs.users(node))
