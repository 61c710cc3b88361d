"""Marks the calls that stay in float although no rule of the spec names them."""

from collections.abc import Callable, Iterable

from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, origins

_MARK = "qpipe_float"


def keep(nodes: Iterable[Node]) -> None:
    """Marks nodes in the metadata that decomposing, exporting and saving a graph all carry along."""
    for node in sorted(nodes):
        # One part of a split cannot be float while the split itself works on codes.
        if not graphs.is_call(node, "getitem") or is_kept(graphs.source(node)):
            node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: True}


def is_kept(node: Node) -> bool:
    return _MARK in node.meta.get("custom", {})


def unrounded(module: GraphModule, stays_float: Callable[[Node], bool], inputs: Iterable[Node]) -> set[Node]:
    """Finds the tensors that were never rounded: float inputs, results of float calls, and what only moves those."""
    found, fixed = set(inputs), graphs.constants(module)
    for node in module.graph.nodes:
        only_moves = (graphs.moves_data(node) and not graphs.mutates(node)) or node.op == "call_module"
        sources = [x for x in node.all_input_nodes if graphs.is_float(x) and x not in fixed]
        if (only_moves and sources and found.issuperset(sources)) or (node.op == "call_function" and stays_float(node)):
            found.add(node)
    return found


def remembered(module: GraphModule) -> Callable[[GraphModule], None]:
    """Gives a function that marks the same calls again, and their constants, after passes that drop the mark."""
    calls = graphs.calls(module)
    kept = {origins.of(x) for x in calls if is_kept(x)} - {None, *(origins.of(x) for x in calls if not is_kept(x))}

    def mark(later: GraphModule) -> None:
        keep(x for x in graphs.calls(later) if origins.of(x) in kept)
        fixed = graphs.constants(later)
        for node in reversed(graphs.calls(later)):
            if node in fixed and node.users and all(map(is_kept, node.users)):
                keep([node])

    return mark if any(map(is_kept, calls)) else lambda _: None
