"""Keeps a function that is to become a table from the quantizer, which would take it apart or pass over it.

While observers are placed, a `tanh` stands in for it. So its argument and its result are quantized, as the spec says
for that layer, and nothing between them is.
"""

import torch
from torch.fx import GraphModule

from qpipe.worker.ir import graphs, pointwise
from qpipe.worker.ir.rewrite import Builder, Constants

_FUNCTION = "qpipe_function"
_STAND_IN = "qpipe_stand_in"


def request(function: pointwise.Function) -> None:
    function.calls[-1].meta[_FUNCTION] = function


def hide(module: GraphModule) -> list[GraphModule]:
    """Puts a stand-in in the place of each requested function, and returns the functions for `reveal`."""
    requested = [node.meta.pop(_FUNCTION) for node in graphs.calls(module) if _FUNCTION in node.meta]
    if not requested:
        return []
    constants = Constants(module)
    hidden = [function.extracted(constants) for function in requested]
    for index, function in enumerate(requested):
        result = function.calls[-1]
        stand_in = Builder(result)(torch.ops.aten.tanh.default, function.argument)
        stand_in.meta[_STAND_IN] = index
        result.replace_all_uses_with(stand_in)
    graphs.erase_unread(node for function in requested for node in function.calls)
    module.graph.eliminate_dead_code()
    module.recompile()
    return hidden


def reveal(module: GraphModule, hidden: list[GraphModule]) -> None:
    for node in graphs.calls(module, "tanh"):
        if _STAND_IN in node.meta:
            build = Builder(node)
            build.replace(build.inline(hidden[node.meta[_STAND_IN]], [graphs.source(node)]))
    module.recompile()
