"""Keeps the toolchain from losing a mutable buffer's reads, writes or initial value."""

import itertools
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, state
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


class StateRead(Fix):
    """Joins the read of a mutable buffer to its write again.

    Before quantizing, ExecuTorch gives each use of a buffer a name of its own, and a quantizer may put a calibration
    node before the write. Either way the buffer that is read looks constant, and is folded into one, so every call sees
    the initial value.
    """

    name = "state-read"
    point = "prepared"
    satisfies = "state"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        return (write for write in filter(graphs.mutates, graphs.calls(module)) if state.rejoin(module, write))


class StateCopy(Fix):
    """Keeps the write that gives a mutable buffer the value of another buffer.

    ExecuTorch leaves out the write of a buffer that an operator has updated in place. It takes any buffer for that one,
    so `self.previous.copy_(self.current)` or `self.state.copy_(self.initial)` does nothing on the device. Two
    buffers that are given one value also need a copy each, or the program cannot be lowered.
    """

    name = "state-copy"
    point = "coded"
    satisfies = "state"
    float_builds = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        written, taken = graphs.written_buffers(module), set[Node]()
        for write in itertools.chain.from_iterable(state.writes(module).values()):
            buffer, value, build = graphs.source(write), state.written(write), Builder(write)
            if value in taken and value.op != "get_attr":
                yield write
                write.update_arg(1, build(aten.copy.default, buffer, value))
            taken.add(value)
            if value.op != "get_attr" or isinstance(stored := graphs.attribute(module, value), Parameter):
                continue
            yield write
            is_constant = value.target not in written
            write.update_arg(1, build.parameter(stored) if is_constant else build(aten.copy.default, buffer, value))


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
