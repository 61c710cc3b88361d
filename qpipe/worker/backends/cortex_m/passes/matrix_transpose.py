"""Transposes that CMSIS-NN's kernel for matrices gets wrong."""

import math
from collections.abc import Iterator

from torch.fx import GraphModule

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class MatrixTranspose(Fix):
    """Transposes a very wide matrix as a tensor of three axes.

    The kernel that swaps the last two axes has 16-bit offsets, which wrap past 9,362 columns on MVE. It also swaps
    them when it is asked to keep their order. Three axes go to the general kernel instead. Nothing more is copied.
    """

    name = "matrix-transpose"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "isa-contract"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            yield Repaired(node, "it takes the general kernel instead of the one for matrices")
            build, (*batch, rows, columns) = Builder(node), call.shapes["input"]
            matrices = calls.viewed(build, graphs.source(node), [math.prod(batch), rows, columns])
            order = [0, *(1 + axis - len(batch) for axis in call.options["perm"][-2:])]
            build.replace(calls.viewed(build, build(node.target, matrices, order), graphs.shape(node)))
