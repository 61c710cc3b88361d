from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, sizes
from qpipe.worker.ir.origins import op_name
from qpipe.worker.ir.rewrite import Builder

_FILLS = {"new_zeros": 0, "new_ones": 1, "new_full": None}
_BLANKS: dict[str, Any] = {"zeros_like": 0, "empty_like": 0, "ones_like": 1, "full_like": None}


class NewTensor(Fix):
    """Cuts `x.new_zeros(size)` and its kin loose from `x`, of which they take only the type.

    What is built from such a tensor alone, like the mask of a Swin transformer, is then a constant, and is computed
    ahead of time. A `zeros_like` whose slices are written becomes a constant too, since a kernel would fill it with the
    integer 0 and not with the zero point. So do indices that `forward` writes out with `torch.tensor`, and
    a new tensor that is squeezed in place.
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
        for node in filter(_is_a_canvas, graphs.calls(module, *_BLANKS)):
            yield node
            fill, build = graphs.arguments(node).get("fill_value", _BLANKS[op_name(node)]), Builder(node)
            build.replace(build.constant(torch.full(graphs.shape(node), fill, dtype=graphs.value(node).dtype)))
        for node in filter(_only_looks_written, graphs.calls(module, "detach", "squeeze", "unsqueeze")):
            yield node
            build = Builder(node)
            build.replace(build.reshape(graphs.source(node), graphs.shape(node)))


def _only_looks_written(node: Node) -> bool:
    """Export detaches a literal in place, and `zeros(...).squeeze_(0)` changes no value either."""
    source = graphs.source(node)
    if not graphs.mutates(node) or len(source.users) > 1:
        return False
    if graphs.is_call(node, "detach"):
        return graphs.is_call(source, "lift_fresh") and not graphs.is_float(node)
    return source.op == "call_function" and not source.all_input_nodes


def _is_a_canvas(node: Node) -> bool:
    """Tells whether a blank tensor is put together with others. In arithmetic it is left for a lookup table."""
    is_filled = any(graphs.moves_data(user) or op_name(user).startswith(("index_", "scatter")) for user in node.users)
    return is_filled and graphs.is_float(node) and len(node.all_input_nodes) == 1 and sizes.is_fixed(graphs.value(node))
