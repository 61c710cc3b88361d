"""Lets a convolution write another width than it reads, which Arm's lowering can do but cannot trace.

Until a convolution becomes a TOSA operator with its rescale, tracing gives its result the type of its input. A cast
stands behind it for that long.
"""

from executorch.backends.arm._passes import ArmPass
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import PassResult
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs

_CAST = ops.edge.aten._to_copy.default
"""The model's own casts are another operator, `_to_dim_order_copy`."""


class DeclareWidths(ArmPass):  # type: ignore[misc]
    _passes_required_after: set[type] = set()

    def call(self, module: GraphModule) -> PassResult:
        layers = list(filter(_changes_width, graphs.calls(module, "convolution", "linear")))
        for layer in layers:
            dtype, readers = layer.meta["output_qparams"][0].dtype, list(layer.users)
            with module.graph.inserting_after(layer):
                cast = module.graph.call_function(_CAST, (layer,), {"dtype": dtype})
            cast.meta = {"val": graphs.value(layer), "stack_trace": layer.meta.get("stack_trace")}
            for reader in readers:
                reader.replace_input_with(layer, cast)
        return PassResult(super().call(module).graph_module if layers else module, bool(layers))


def remove_casts(module: GraphModule) -> bool:
    casts = module.graph.find_nodes(op="call_function", target=_CAST)
    for cast in casts:
        cast.replace_all_uses_with(graphs.source(cast))
        module.graph.erase_node(cast)
    return bool(casts)


def _changes_width(layer: Node) -> bool:
    given, written = (layer.meta.get(key, {}).get(0) for key in ("input_qparams", "output_qparams"))
    return bool(given and written and given.dtype != written.dtype)
