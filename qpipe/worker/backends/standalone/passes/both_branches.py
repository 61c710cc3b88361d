from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class BothBranches(Fix):
    """Computes both branches of a `torch.cond`, and selects between their results.

    A standalone method is a plain sequence of calls, and the layers in a branch are then quantized like any others.
    """

    name = "both-branches"
    kind = "lowering"
    targets = ("standalone",)
    satisfies = "cpu-fallback"
    before = ("functionalize",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        while found := module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            node: Node = found[0]
            arguments: Any = node.args
            (condition, *branches, operands), build = arguments, Builder(node)
            yield Repaired(node, "every call takes the time of both branches")
            results = (build.inline(graphs.attribute(module, x), list(operands)) for x in branches)
            build.replace([build(torch.ops.aten.where.self, condition, *pair) for pair in zip(*results, strict=True)])
            for branch in branches:
                module.graph.erase_node(branch)
                module.delete_submodule(branch.target)
