"""Mutable buffers whose initial value is not in the file."""

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix


class InitialState(Fix):
    """Stores each mutable buffer's initial value in the program.

    ExecuTorch stores only a mutable buffer's shape, so on the device it starts as whatever was in RAM, even if the
    model starts it at zero. The value costs its size in flash.
    """

    name = "initial-state"
    point = "edge"
    satisfies = "state"
    float_builds = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in module.graph.find_nodes(op="placeholder"):
            if node.name in context.state:
                node.meta["et_init_buffer"] = True  # what InitializedMutableBufferPass leaves for the emitter
                yield node
