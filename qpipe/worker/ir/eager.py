"""Runs a graph in PyTorch, as the reference that a program is compared with."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.utils import _pytree as pytree

from qpipe.facts.operators import CODED_EMBEDDINGS
from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.handovers import RESTART as RESTART

Sample = tuple[Tensor, ...]
Tap = Callable[[Tensor], Tensor]


class _WithEvent(tuple[Tensor, ...]):
    event: int


def with_event(tensors: Iterable[Tensor], event: int) -> Sample:
    """Makes a sample that carries the event which has to happen before it."""
    sample = _WithEvent(tensors)
    sample.event = event
    return sample


def event_of(sample: Sequence[Tensor]) -> int:
    return sample.event if isinstance(sample, _WithEvent) else 0


def tensors(results: object) -> Sample:
    return tuple(leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, Tensor))


def run(module: torch.nn.Module, samples: Iterable[Sequence[Tensor]], call: Any = None) -> Iterator[Sample]:
    """Calls a module on each sample in turn, then puts its state back as it was."""
    restore, event = remembered(module), graphs.event_buffer(module) if isinstance(module, GraphModule) else None
    try:
        for sample in samples:
            if event_of(sample) == RESTART:
                restore()
            elif event and event_of(sample):
                operator.attrgetter(str(event.target))(module).fill_(event_of(sample))
            with torch.no_grad():
                results = tensors((call or module)(*(tensor.clone() for tensor in sample)))
            yield tuple(tensor.clone() for tensor in results)
    finally:
        restore()


def remembered(module: torch.nn.Module) -> Callable[[], None]:
    """Gives a function that restores the module's present state, whether calls write to a buffer or reassign it."""
    names: Iterable[str] = (name for name, _ in module.named_buffers(remove_duplicate=False))
    if isinstance(module, GraphModule):  # whose other buffers may be observers', and are meant to change
        names = graphs.written_buffers(module)
    state = [(name, buffer := operator.attrgetter(name)(module), buffer.clone()) for name in names]

    def restore() -> None:
        for name, buffer, initial in state:
            owner, _, field = name.rpartition(".")
            setattr(module.get_submodule(owner), field, buffer.copy_(initial))

    return restore


def fork(module: GraphModule) -> GraphModule:
    """Copies a module's graph and state, and shares its weights."""
    graph, copies = torch.fx.Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for original, made in copies.items():
        made.name = original.name
    forked = GraphModule(module, graph)
    for name in graphs.written_buffers(forked):
        owner, _, field = name.rpartition(".")
        setattr(forked.get_submodule(owner), field, copy.deepcopy(getattr(forked.get_submodule(owner), field)))
    return forked


def revealing(module: GraphModule, nodes: list[Node]) -> GraphModule:
    """Makes a copy whose outputs are the results of some nodes."""
    module = fork(module)
    by_name = {node.name: node for node in module.graph.nodes}
    module.graph.output_node().args = (tuple(by_name[node.name] for node in nodes),)
    module.recompile()
    return module


def computing_only(module: GraphModule, nodes: list[Node]) -> GraphModule:
    """Makes a copy that computes only some tensors, and its state."""
    part = revealing(module, nodes)
    part.graph.eliminate_dead_code()
    part.recompile()
    return part


def from_here_on(
    module: GraphModule, nodes: list[Node], samples: Iterable[Sample]
) -> tuple[GraphModule, Iterable[Sample]]:
    """Gives the part of a graph from the first of some nodes on, and that part's inputs, for running it many times.

    Nodes keep their names. A graph that has state, or whose later part overwrites its earlier, is given whole.
    """
    rest, names = fork(module), {node.name for node in nodes}
    order = list(rest.graph.nodes)
    earlier = set(itertools.takewhile(lambda node: node.name not in names, order))
    taken = [x for x in order if x in earlier and x.op != "get_attr" and not earlier.issuperset(x.users)]
    written = {graphs.storage(graphs.source(x)) for x in order if x not in earlier and graphs.mutates(x)}
    if graphs.written_buffers(rest) or written & earlier or not all(isinstance(graphs.value(x), Tensor) for x in taken):
        return rest, samples
    given = run(revealing(module, taken), samples)
    for node in taken:
        node.op, node.target, node.args, node.kwargs = "placeholder", node.name, (), {}
    for node in reversed(order):
        if node in earlier and node not in taken and not node.users:
            rest.graph.erase_node(node)
    rest.recompile()
    return rest, given


def with_weights_dequantized(module: GraphModule) -> GraphModule:
    """Makes a copy whose weights are dequantized once, and not on every call."""
    module = fork(module)
    fixed = graphs.constants(module)
    for node in graphs.calls(module):
        if graphs.is_call(node, *CODED_EMBEDDINGS):
            _decode_table(module, node)
        elif qdq.is_dequantize(node) and node in fixed and all(x.op == "get_attr" for x in node.all_input_nodes):
            module.register_buffer(f"_{node.name}", graphs.evaluate(node, lambda x: graphs.attribute(module, x)))
            node.op, node.target, node.args, node.kwargs = "get_attr", f"_{node.name}", (), {}
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _decode_table(module: GraphModule, lookup: Node) -> None:
    *stored, indices = lookup.args
    table: Any = map_arg(stored, lambda x: graphs.attribute(module, x))
    target: Any = lookup.target
    module.register_buffer(f"_{lookup.name}", target(*table, torch.arange(len(table[0]))))
    with module.graph.inserting_before(lookup):
        decoded = module.graph.get_attr(f"_{lookup.name}")
    lookup.target, lookup.args = torch.ops.aten.embedding.default, (decoded, indices)


def activation_quantizers(module: GraphModule) -> list[Node]:
    fixed = graphs.constants(module)
    return [node for node in qdq.quantizers(module) if node not in fixed]


def tapped(module: GraphModule, taps: dict[Node, Tap]) -> GraphModule:
    """Makes a copy in which the first argument of some nodes passes through a function, which may change it."""
    by_name = {node.name: tap for node, tap in taps.items()}
    module = fork(module)
    for node in list(module.graph.nodes):
        if node.name in by_name:
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_function(by_name[node.name], (node.args[0],)))
    module.recompile()
    return module


def rounding(step: Tensor | float, offset: Tensor | float = 0) -> Tap:
    """Gives a function that rounds to multiples of a step from an offset, and never saturates."""
    return lambda x: ((x - offset) / step).round() * step + offset


def with_results_tapped(module: GraphModule, taps: dict[Node, Tap]) -> GraphModule:
    """Makes a copy in which the results of some nodes pass through a function. Nodes are matched by name."""
    by_name = {node.name: tap for node, tap in taps.items()}
    module = fork(module)
    first_call = next(node for node in module.graph.nodes if node.op != "placeholder")
    for node in list(module.graph.nodes):
        if node.name in by_name:
            with module.graph.inserting_before(first_call if node.op == "placeholder" else node.next):
                result = module.graph.call_function(by_name[node.name], (None,))
            node.replace_all_uses_with(result)
            result.update_arg(0, node)
    module.recompile()
    return module
