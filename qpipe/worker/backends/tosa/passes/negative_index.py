from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten


class NegativeIndex(Fix):
    """Adds the size of its axis to a negative index that is computed at run time, as in `ring[at - 1]`.

    PyTorch counts such an index from the end, and Arm's passes do not.
    """

    name = "negative-index"
    requires = ("tosa-delegate",)
    satisfies = "lowering-mismatch"
    float_builds = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        if context.target.chooses_on_cpu:  # whose kernels count as PyTorch does
            return
        constants = Constants(module)
        for node in graphs.calls(module, "index", "index_put"):
            indices, build = list(graphs.arguments(node)["indices"]), Builder(node)
            if any(x and graphs.value(x).dtype == torch.bool for x in indices):
                continue
            for axis, index in enumerate(indices):
                if index and index not in constants:
                    yield node
                    size = graphs.value(graphs.source(node)).shape[axis]
                    from_the_end = build(aten.add.Tensor, index, size)
                    indices[axis] = build(aten.where.self, build(aten.lt.Scalar, index, 0), from_the_end, index)
            node.update_arg(1, indices)
