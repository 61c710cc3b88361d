"""Works out what an edge graph holds in its arena, call by call."""

from executorch.exir import memory
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from qpipe.facts.dataflow import Access, Dataflow
from qpipe.facts.lifetimes import aligned
from qpipe.fixes import Context
from qpipe.targets.cores import INSTRUCTION_SETS
from qpipe.worker.backends.cortex_m import scratch
from qpipe.worker.ir import graphs


class Liveness:
    def __init__(self, module: GraphModule, context: Context) -> None:
        (isa,), fixed = context.traits.intersection(INSTRUCTION_SETS), graphs.constants(module, context.weights)
        inputs = [
            x for x in module.graph.find_nodes(op="placeholder") if x not in fixed and graphs.value(x) is not None
        ]
        # A pass leaves its dead nodes until it ends.
        needed = set(graphs.reachable(module.graph.output_node(), lambda node: node.all_input_nodes)) - fixed
        self.calls = [x for x in graphs.calls(module) if x in needed and x.target is not memory.alloc]
        self.held = {node: _bytes(node) for node in (*inputs, *self.calls)}
        self.scratch = {node: aligned(scratch.in_graph(node, isa)) for node in self.calls}
        self.state_bytes = sum(self.held[x] for x in inputs if x.name in context.state)
        passing = [x for x in inputs if x.name not in context.state]
        accesses = [Access(node.all_input_nodes, [node]) for node in self.calls]
        sets = [set(passing), *Dataflow(passing, accesses, module.graph.output_node().all_input_nodes).live_sets()[1:]]
        views = set(graphs.calls(module, "view"))
        self.live = [
            sum(self.held[x] for x in live | ({node} - views)) + self.scratch[node] + self.state_bytes
            for node, live in zip(self.calls, sets, strict=False)
        ]
        """So many bytes are needed during each call."""
        self.cuts = {-1: passing[0]} if len(passing) == 1 else {}
        """After these calls only one tensor is needed."""
        self.cuts |= {at: node for at, node in enumerate(self.calls) if sets[at + 1] == {node}}


def _bytes(node: Node) -> int:
    return sum(
        aligned(x.numel() * x.element_size()) for x in pytree.tree_leaves(graphs.value(node)) if hasattr(x, "numel")
    )
