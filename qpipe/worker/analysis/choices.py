"""Analyses choices: outputs that are chosen and not computed, such as class numbers, indices, masks and detections.

The distance between two indices means nothing. So a choice is judged by its scores, which are the real values that it
is made from.
"""

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from qpipe.worker.ir import detection, eager, graphs

_INDEXING = ("argmax", "argmin", "argsort", "kthvalue", "max", "median", "min", "sort", "topk")


def is_choice(node: Node) -> bool:
    return _is_whole(node) or node in _detected(node)


def _detected(node: Node) -> set[Node]:
    assert node.graph.owning_module
    return detection.chosen(node.graph.owning_module)


def _is_whole(node: Node) -> bool:
    values = pytree.tree_leaves(graphs.value(node))
    return any(isinstance(value, Tensor) and not value.is_floating_point() for value in values)


def deciding(output: Node) -> list[Node]:
    """Lists the calls between a choice and its scores, in order."""
    if output in (steps := _detected(output)):
        steps = {x for x in steps if x.target is not detection.candidates}
        return sorted(graphs.reachable(output, lambda x: [y for y in x.all_input_nodes if y in steps]))
    upstream = graphs.reachable(output, lambda x: list(filter(_is_whole, x.all_input_nodes)) if _can_repeat(x) else [])
    return sorted(filter(_can_repeat, upstream))


def _can_repeat(node: Node) -> bool:
    """Tells whether a call can be run again by itself, which a branch or a write to state cannot."""
    call = graphs.source(node) if graphs.is_call(node, "getitem") else node
    return bool(graphs.schema(call)) and not graphs.writes_state(call)


def scores(module: GraphModule, output: Node) -> list[Node]:
    """Lists a choice's scores once for each use, so that the list is the same before and after quantizing."""
    if not is_choice(output):
        return []
    if output in _detected(output):
        return [x for x in detection.marks(module) if not set(x.users).isdisjoint(deciding(output))]
    fixed = graphs.constants(module)
    return [x for node in deciding(output) for x in node.all_input_nodes if not _is_whole(x) and x not in fixed]


def is_index(output: Node) -> bool:
    return any(graphs.is_call(node, *_INDEXING) for node in deciding(output))


def decision(*outputs: Node) -> tuple[GraphModule, list[Node]]:
    """Returns the calls that make choices as a graph of their own, and the nodes whose results that graph takes."""
    calls, graph = sorted({node for output in outputs for node in deciding(output)}), Graph()
    needed = [*(x for node in calls for x in node.all_input_nodes), *outputs]
    sources = [node for node in dict.fromkeys(needed) if node not in calls]
    copies = {node: graph.placeholder(f"source_{at}") for at, node in enumerate(sources)}
    for node in calls:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[output] for output in outputs))
    return GraphModule({}, graph), sources


def with_scores(module: GraphModule) -> GraphModule:
    """Returns the graph with each choice replaced by its flattened scores, or the same graph if it has no choice."""
    if not any(scores(module, output) for output in graphs.outputs(module)):
        return module
    module = eager.fork(module)
    behind = [(output, scores(module, output)) for output in graphs.outputs(module)]
    with module.graph.inserting_before(end := module.graph.output_node()):
        end.args = (tuple(module.graph.call_function(_row, (nodes,)) if nodes else x for x, nodes in behind),)
    module.recompile()
    return module


def _row(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
