"""Groups the places that hold the same codes, with the calls that make and read them.

It works on any graph in which a module's call stands for each rounding: an observer, or a `FakeQuantizer`.
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, products

_RESCALING = (*products.NAMES, "add", "sub", "mul", "bmm", "matmul", "mm", "sum")
_SELECTING = ("max_pool2d", "amax", "amin", "maximum", "minimum")


@dataclass(frozen=True)
class Cluster:
    """Holds a tensor, and what only moves, clamps or selects its codes."""

    rounding: Any
    places: list[Node]
    inside: list[Node]
    """These calls lie between its places."""

    @property
    def makers(self) -> list[Node]:
        """Lists the nodes that give its values. A clamp that is fused into its layer stands for that layer."""
        sources = (x for x in map(graphs.source, self.places) if x not in self.inside and x not in self.places)
        return [graphs.source(x) if _is_fused_clamp(x) else x for x in sources]

    @property
    def readings(self) -> list[tuple[Node, Node]]:
        """Lists each place with each node outside that reads it."""
        own = {*self.places, *self.inside}
        return [(place, user) for place in self.places for user in graphs.users(place) if user not in own]


def find(module: GraphModule) -> list[Cluster]:
    clusters, seen = list[Cluster](), graphs.constants(module)
    for node in module.graph.nodes:
        if node.op == "call_module" and node not in seen:
            clusters.append(_around(module, node))
            seen.update(clusters[-1].places)
    return clusters


def rounding_at(module: GraphModule, node: Node) -> Any:
    return graphs.attribute(module, node) if node.op == "call_module" else None


def _around(module: GraphModule, place: Node) -> Cluster:
    own = rounding_at(module, place)

    def is_member(node: Node) -> bool:
        if not _keeps_codes(node):
            return rounding_at(module, node) is own
        before = graphs.source(node).all_input_nodes if graphs.is_call(node, "getitem") else node.all_input_nodes
        after = [x for user in node.users for x in (user.users if graphs.is_call(user, "getitem") else [user])]
        return all(any(rounding_at(module, x) is own for x in side) for side in (before, after))

    found = sorted(graphs.reachable(place, lambda x: list(filter(is_member, (*x.all_input_nodes, *x.users)))))
    return Cluster(own, [x for x in found if x.op == "call_module"], [x for x in found if x.op != "call_module"])


def writes_any_width(maker: Node) -> bool:
    """Tells whether a maker ends in a rescale or a quantize, and so gives 8 or 16 bits whatever it computes in."""
    return maker.op in ("placeholder", "get_attr") or graphs.is_call(maker, *_RESCALING)


def selects(node: Node) -> bool:
    return graphs.is_call(node, *_SELECTING)


def _keeps_codes(node: Node) -> bool:
    return (graphs.moves_data(node) and not graphs.mutates(node)) or bool(graphs.clamp_bounds(node)) or selects(node)


def _is_fused_clamp(node: Node) -> bool:
    return bool(graphs.clamp_bounds(node)) and graphs.source(node).op == "call_function"
