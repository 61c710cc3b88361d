"""Joins a model's methods into one graph for an iteration: a call of each in turn, and firmware's copies between them.

Everything up to lowering works on that graph. So a weight is rounded once for all methods, and each method is
calibrated on the state and the inputs that the others really leave. Lowering cuts it into its methods again.

A command, such as `reset`, would wipe the state in every iteration. Its writes therefore count only on its event.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from qpipe.facts import places
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.ir import graphs, handovers, state
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten
_FIRMWARE = ""
"""This is the method's name in the write that keeps an output until it is fed."""
_EVENT = "_event"
_IGNORE_THEIR_TENSOR = (
    *("zero", "fill", "copy", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "new_full"),
)


def is_needed(signature: ProgramSignature) -> bool:
    return len(signature.methods) > 1 or bool(signature.feeds)


def plain_writes(module: GraphModule) -> None:
    """Makes a method give each buffer one whole value, which is a constant where it can be."""
    stores = list(filter(graphs.writes_state, graphs.calls(module)))
    whole = [write for writes in state.writes(module).values() for write in writes]
    if len(whole) < len(stores) or any(map(state.is_seen_elsewhere, stores)):
        state.functionalize(module)
    constants = Constants(module)
    for node in graphs.calls(module, *_IGNORE_THEIR_TENSOR):
        first, *others = node.all_input_nodes
        if first.op == "get_attr" and not graphs.mutates(node) and all(x in constants for x in others):
            made = Builder(node).parameter(constants[node])  # a buffer would need `state-copy`
            constants.add([made])
            Builder(node).replace(made)
    module.graph.eliminate_dead_code()


def join(methods: Mapping[str, GraphModule], signature: ProgramSignature, shared: Container[str]) -> GraphModule:
    """Joins the methods. `shared` names the model's parameters and buffers. Other attributes are one method's."""
    joiner = _Joiner(methods, signature, shared)
    for name in (*signature.commands, *(x for x in signature.methods if x not in signature.commands)):
        joiner.call(name, methods[name])
    return joiner.finished()


def state_writers(methods: Mapping[str, GraphModule]) -> dict[str, list[str]]:
    """Lists the methods that write each buffer, for the buffers that some method also reads."""
    writers: dict[str, list[str]] = {}
    for name, module in methods.items():
        for buffer in state.writes(module):
            writers.setdefault(buffer, []).append(name)
    read = {
        node.target
        for module in methods.values()
        for node in module.graph.find_nodes(op="get_attr")
        if any(not (graphs.mutates(user) and user.args[0] is node) for user in node.users)
    }
    return {buffer: writers[buffer] for buffer in sorted(writers) if buffer in read}


class _Joiner:
    def __init__(self, methods: Mapping[str, GraphModule], signature: ProgramSignature, shared: Container[str]) -> None:
        self._signature, self._shared, self._graph = signature, shared, Graph()
        self._attributes: dict[str, Any] = {}
        self._stored: dict[str, Node] = {}
        self._latest: dict[str, Node] = {}
        """This holds the latest value of each buffer that the iteration has written so far."""
        self._mutable = state_writers(methods)
        self._inputs = [self._graph.placeholder(f"input_{index}") for index in range(len(signature.inputs))]
        self._outputs: dict[int, Node] = {}
        self._feeders = {fed: output for output, fed in signature.feeds.items()}

    def call(self, method: str, module: GraphModule) -> None:
        copies: dict[Node, Node] = {}
        positions = places(self._signature.inputs, method)
        for node, index in zip(module.graph.find_nodes(op="placeholder"), positions, strict=True):
            self._inputs[index].meta = dict(node.meta)
            copies[node] = self._fed(index) if index in self._feeders else self._inputs[index]
        reads: dict[str, Node] = {}
        for node in module.graph.nodes:
            if node.op == "get_attr":
                name = str(node.target) if node.target in self._shared else f"{method}_{node.target}".replace(".", "_")
                copies[node] = self._attribute(name, graphs.attribute(module, node))
                if name in self._mutable:
                    copies[node] = reads.setdefault(name, self._graph.call_function(handovers.READ, (self._now(name),)))
            elif graphs.mutates(node) and (buffer := graphs.storage(node)).op == "get_attr":
                copies[node] = copies[state.written(node)]
                if buffer.target in self._mutable:
                    self._write(str(buffer.target), copies[node], method)
            elif node.op == "call_function":
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
        results = (copies[node] for node in graphs.outputs(module))
        self._outputs |= dict(zip(places(self._signature.outputs, method), results, strict=True))

    def finished(self) -> GraphModule:
        for output in self._signature.feeds:
            if (name := fed_buffer(output)) in self._stored:
                self._write(name, self._outputs[output], _FIRMWARE)
        if _EVENT in self._stored:
            self._latest[_EVENT] = self._attribute("_no_event", _event_of(0))
        for name, value in self._latest.items():
            self._graph.call_function(aten.copy_.default, (self._stored[name], value))
        self._graph.output(tuple(self._outputs[index] for index in sorted(self._outputs)))
        self._graph.eliminate_dead_code()
        return GraphModule(self._attributes, self._graph)

    def _attribute(self, name: str, value: Any) -> Node:
        if name not in self._stored:
            self._attributes[name], self._stored[name] = value, self._graph.get_attr(name)
        return self._stored[name]

    def _now(self, name: str) -> Node:
        return self._latest.get(name, self._stored[name])

    def _event(self) -> Node:
        return self._attribute(_EVENT, _event_of(handovers.RESTART))

    def _write(self, name: str, value: Node, method: str) -> None:
        commands = self._signature.commands
        event, when = (self._event(), commands.index(method) + 1) if method in commands else (None, 0)
        self._latest[name] = self._graph.call_function(handovers.WRITE, (self._now(name), value, event, when, method))

    def _fed(self, index: int) -> Node:
        given, output, port = self._inputs[index], self._feeders[index], self._signature.inputs[index]
        if output in self._outputs:
            return self._graph.call_function(handovers.FEED, (given, self._outputs[output], None, output))
        kept = self._attribute(fed_buffer(output), torch.zeros(port.shape, dtype=getattr(torch, port.dtype)))
        return self._graph.call_function(handovers.FEED, (given, kept, self._event(), output))


def fed_buffer(output: int) -> str:
    """Names the buffer that carries an output to the input that it feeds."""
    return f"_fed_{output}"


def _event_of(value: int) -> Tensor:
    return torch.full([1], value, dtype=torch.int32)


def own_tensors(module: GraphModule) -> list[Node]:
    """Lists the tensors that only join the methods, and are never quantized: buffers, their values, and unused data."""
    calls = handovers.calls(module)
    chains = [x for node in calls for x in (graphs.source(node), *node.args[2:3]) if isinstance(x, Node)]
    chains += [x for x in calls if x.target is handovers.WRITE]
    return [*chains, *(user for node in chains for user in node.users if graphs.mutates(user))]


def unhook(module: GraphModule) -> dict[Node, str]:
    """Removes all that joins the methods, so that each uses the buffers themselves. Gives each write's method."""
    calls = handovers.calls(module)
    buffers = {node: graphs.buffer_behind(node) for node in calls if node.target is not handovers.FEED}
    for store in filter(graphs.writes_state, graphs.calls(module)):
        module.graph.erase_node(store)
    writes = {}
    for node in calls:
        if node.target is handovers.WRITE and (method := graphs.arguments(node)["method"]) != _FIRMWARE:
            value = state.written(node)
            writes[Builder(node, like=value)(aten.copy_.default, buffers[node], value)] = method
        node.replace_all_uses_with(buffers.get(node) or graphs.source(node))
    module.graph.eliminate_dead_code()
    return writes


def cut(module: GraphModule, signature: ProgramSignature, writes: Mapping[Node, str]) -> dict[str, GraphModule]:
    """Splits a graph into its methods, after `unhook`."""
    inputs, outputs = module.graph.find_nodes(op="placeholder"), graphs.outputs(module)
    mutable, methods = graphs.written_buffers(module), {}
    for method in signature.methods:
        results = [outputs[index] for index in places(signature.outputs, method)]
        ends = [*results, *(write for write, writer in writes.items() if writer == method)]
        needed = {node for end in ends for node in graphs.reachable(end, lambda x: x.all_input_nodes)}
        needed |= {inputs[index] for index in places(signature.inputs, method)}
        graph, copies = Graph(), dict[Node, Node]()
        for node in sorted(needed):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        # A backend takes a buffer that the method does not write for a weight.
        written = {graphs.source(end).target for end in ends if end in writes}
        for buffer in graph.find_nodes(op="get_attr"):
            if buffer.target in mutable - written:
                graph.call_function(aten.copy_.default, (buffer, buffer))
        graph.output(tuple(copies[node] for node in results))
        methods[method] = GraphModule(module, graph)
    return methods
