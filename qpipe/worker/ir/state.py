"""The buffers that a graph keeps from call to call."""

from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs


@dataclass
class State:
    reads: list[Node] = field(default_factory=list)
    """The nodes that give its value."""
    values: list[Node] = field(default_factory=list)
    """Those whose results it is given."""


def writes(module: GraphModule) -> dict[str, list[Node]]:
    """By buffer, for those that only ever get a whole new value."""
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


def buffers(module: GraphModule) -> dict[str, State]:
    """A write gives the buffer's new value, so it is a read too."""
    stored = module.graph.find_nodes(op="get_attr")
    return {
        name: State([*(x for x in stored if x.target == name), *nodes], list(map(written, nodes)))
        for name, nodes in writes(module).items()
    }
