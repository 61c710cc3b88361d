"""The copy of one buffer to another, which is dropped."""

from collections.abc import Iterator

from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class StateCopy(Fix):
    """Keeps the write that gives a mutable buffer the value of another buffer.

    ExecuTorch leaves out the write of a buffer that an operator has updated in place. It takes any buffer for that one,
    so `self.previous.copy_(self.current)` or `self.state.copy_(self.initial)` does nothing on the device.
    """

    name = "state-copy"
    point = "edge"
    satisfies = "state"
    float_builds = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        buffers = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
        results, end = graphs.outputs(module), module.graph.output_node()
        for index, name in enumerate(context.written):
            if (value := results[index]).op == "placeholder" and value.name != name and _is_buffer(value):
                yield value
                results[index] = Builder(end, like=value)(ops.edge.aten.copy.default, buffers[name], value)
        graphs.set_outputs(module, results)


def _is_buffer(placeholder: Node) -> bool:
    """`torch.export` names each placeholder by its kind."""
    return placeholder.name.startswith("b_")
