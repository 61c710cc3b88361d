"""Finds the reads and writes of the buffers that a graph keeps from call to call."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, handovers, rewrite


@dataclass
class StateBuffer:
    reads: list[Node] = field(default_factory=list)
    """These nodes give the buffer's value."""
    values: list[Node] = field(default_factory=list)
    """The results of these nodes are written to it."""


def writes(module: GraphModule) -> dict[str, list[Node]]:
    """Lists the writes of each buffer that only ever gets a whole new value."""
    found: dict[str, list[Node]] = {}
    for node in graphs.calls(module):
        if graphs.mutates(node) and (buffer := graphs.storage(graphs.source(node))).op == "get_attr":
            found.setdefault(str(buffer.target), []).append(node)
    return {name: nodes for name, nodes in found.items() if all(map(_replaces, nodes))}


def _replaces(write: Node) -> bool:
    if not graphs.is_call(write, "copy") or graphs.source(write).op != "get_attr":
        return False
    old, new = (graphs.value(graphs.unobserved(x)) for x in (graphs.source(write), written(write)))
    return bool(old.shape == new.shape and old.dtype == new.dtype)


def written(write: Node) -> Node:
    value = write.args[1]
    assert isinstance(value, Node)
    return value


def buffers(module: GraphModule) -> dict[str, StateBuffer]:
    """A write gives the buffer's new value, so it is a read too. In an iteration, the methods' own accesses count."""
    if not handovers.calls(module):
        stored = module.graph.find_nodes(op="get_attr")
        return {
            name: StateBuffer([*(x for x in stored if x.target == name), *nodes], list(map(written, nodes)))
            for name, nodes in writes(module).items()
        }
    found: dict[str, StateBuffer] = {}
    for node in handovers.calls(module, handovers.READ):
        found.setdefault(str(graphs.buffer_behind(node).target), StateBuffer()).reads.append(node)
    for node in handovers.calls(module, handovers.WRITE):
        if kept := found.get(str(graphs.buffer_behind(node).target)):
            kept.values.append(written(node))
    return {name: kept for name, kept in found.items() if kept.values}


def feeds(module: GraphModule) -> list[StateBuffer]:
    """Pairs each input that an output feeds with that output."""
    inputs = handovers.calls(module, handovers.FEED)
    return [StateBuffer([x], [graphs.outputs(module)[graphs.arguments(x)["output"]]]) for x in inputs]


def is_seen_elsewhere(write: Node) -> bool:
    """Tells whether a write in place shows through another name than its own result."""
    if "out" in write.kwargs:
        return True
    memory = graphs.storage(graphs.source(write))
    if memory.op == "get_attr" and not (graphs.is_call(write, "copy") and graphs.source(write) is memory):
        return True
    aliases = graphs.reachable(memory, lambda node: [user for user in node.users if graphs.storage(user) is memory])
    return any(alias < write < user for alias in aliases for user in alias.users)


def functionalize(module: GraphModule) -> None:
    """Removes all in-place writes but one whole `copy_` to each buffer, at the end."""
    rewrite.adopt(module, graphs.unlift(graphs.export(module).run_decompositions({})))


def rejoin(module: GraphModule, write: Node) -> bool:
    """Makes a write and all reads of its buffer use one node, and tells whether that changed the graph."""
    buffer = graphs.unobserved(graphs.source(write))
    if buffer.op != "get_attr":
        return False
    stored = graphs.attribute(module, buffer)
    twins = [
        node
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(other := graphs.attribute(module, node), Tensor) and other.is_set_to(stored)
    ]
    if len(twins) == 1 and graphs.source(write) is buffer:
        return False
    for twin in twins:
        twin.replace_all_uses_with(min(twins))
    write.update_arg(0, min(twins))
    return True
