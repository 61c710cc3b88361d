from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, sizes
from qpipe.worker.ir.origins import op_name
from qpipe.worker.ir.rewrite import Builder

_FILLS = {"new_zeros": 0, "new_ones": 1, "new_full": None}


class NewTensor(Fix):
    """Cuts `x.new_zeros(size)` and its kin loose from `x`, of which they take only the type.

    What is built from such a tensor alone, like the mask of a Swin transformer, is then a constant, and is computed
    ahead of time.
    """

    name = "new-tensor"
    kind = "lowering"
    requires = ("integer-only",)
    satisfies = "cpu-fallback"
    after = ("functionalize",)
    before = ("large-mask",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, *_FILLS):
            if len(node.all_input_nodes) == 1 and sizes.is_fixed(value := graphs.value(node)):
                yield node
                fill, build = graphs.arguments(node).get("fill_value", _FILLS[op_name(node)]), Builder(node)
                build.replace(build(torch.ops.aten.full.default, graphs.shape(node), fill, dtype=value.dtype))
