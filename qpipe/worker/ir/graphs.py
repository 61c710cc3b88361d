"""Reads FX graphs, and moves them between stages."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.graph import CodeGen
from torch.fx.node import map_arg
from torch.fx.traceback import NodeSource

from qpipe.facts.operators import DATA_MOVEMENT
from qpipe.jobs import GRAPH, Artifact
from qpipe.worker.ir import detection, handovers, lookups, qdq, sizes, spectra  # noqa: F401 (saved graphs call their operators)
from qpipe.worker.ir.names import decoded
from qpipe.worker.ir.origins import op_name

INFINITY = float("inf")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def value(node: Node) -> Any:
    """Gives the fake tensor, or tensors, that stand for the node's result."""
    return node.meta.get("val")


def shape(node: Node) -> list[int]:
    return list(value(node).shape)


def per_axis(given: int | Sequence[int], axes: int) -> list[int]:
    """Expands a stride, a padding or the like, which may be given once for all axes."""
    each = [given] if isinstance(given, int) else list(given)
    return each * axes if len(each) == 1 else each


def is_float(node: object) -> bool:
    result = value(unobserved(node)) if isinstance(node, Node) else None
    first = result[0] if isinstance(result, list | tuple) and result else result
    return isinstance(first, Tensor) and first.is_floating_point()


def is_whole(node: Node) -> bool:
    """Tells whether it gives integers of the types of indices and counters, which are never codes or PCM."""
    return getattr(value(node), "dtype", None) in (torch.int32, torch.int64)


def calls(module: GraphModule, *names: str) -> list[Node]:
    """Lists the calls of some operators, given by their plain names, or all calls."""
    return [node for node in module.graph.nodes if node.op == "call_function" and (not names or op_name(node) in names)]


def is_call(node: object, *names: str) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and op_name(node) in names


def moves_data(node: Node) -> bool:
    return node.op == "call_function" and op_name(node) in DATA_MOVEMENT


def source(node: Node) -> Node:
    """Gives the first tensor argument."""
    return node.all_input_nodes[0]


def users(node: Node) -> list[Node]:
    """Lists a node's users, without the assertions of its type that export adds."""
    return [user for user in node.users if not is_call(user, "assert_tensor_metadata")]


def unobserved(node: Node) -> Node:
    while node.op == "call_module":
        node = source(node)
    return node


def described(node: Node) -> str:
    """Names a tensor for a message."""
    if node.op == "call_function":
        return f"the result of {op_name(node)}"
    return f'input "{node.name}"' if node.op == "placeholder" else f'the weight "{decoded(str(node.target))}"'


def inputs(module: GraphModule) -> list[Node]:
    """Lists the nodes that give the inputs' values."""
    placeholders = module.graph.find_nodes(op="placeholder")
    return [next((user for user in node.users if user.target is handovers.FEED), node) for node in placeholders]


def outputs(module: GraphModule) -> list[Node]:
    results: Any = module.graph.find_nodes(op="output")[0].args[0]  # which an observer may follow
    return [results] if isinstance(results, Node) else list(results)


def set_outputs(module: GraphModule, results: list[Node]) -> None:
    output = module.graph.output_node()
    output.args = (results[0] if isinstance(output.args[0], Node) else tuple(results),)


def schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def mutates(node: Node) -> bool:
    return bool(schema(node) and schema(node).is_mutable)


def writes_state(node: Node) -> bool:
    return mutates(node) and storage(node).op == "get_attr"


def arguments(node: Node) -> dict[str, Any]:
    """Gives every argument of a call by name, defaults included."""
    defaults = {name: list(x) if isinstance(x, list) else x for name, x in _defaults(node.target).items()}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


@functools.cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def set_arguments(node: Node, **changes: Any) -> None:
    node.args, node.kwargs = tuple((arguments(node) | changes).values()), {}


def evaluate(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Calls a node's operator, with a value in the place of each of its input nodes."""
    operator: Any = node.target
    return operator(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))


def call_by_name(node: Node, given: Mapping[str, Any]) -> Any:
    """Calls a node's operator on other arguments, which are named and ordered as `arguments` gives them."""
    operator: Any = node.target
    count = sum(not argument.kwarg_only for argument in operator._schema.arguments)
    return operator(*list(given.values())[:count], **dict(list(given.items())[count:]))


def attribute(module: GraphModule, node: Node) -> Any:
    return functools.reduce(getattr, str(node.target).split("."), module)


def clamp_bounds(node: Node) -> tuple[float, float] | None:
    """Gives the bounds of an activation that only clamps, or None for any other node."""
    if is_call(node, "relu", "relu6"):
        return 0.0, 6.0 if op_name(node) == "relu6" else INFINITY
    if not is_call(node, "hardtanh", "clamp", "clip", "clamp_min", "clamp_max") or len(node.all_input_nodes) > 1:
        return None
    given = arguments(node)
    low, high = given.get("min", given.get("min_val")), given.get("max", given.get("max_val"))
    return -INFINITY if low is None else float(low), INFINITY if high is None else float(high)


def storage(node: Node) -> Node:
    """Finds the node that allocated the memory which this one's result views or overwrites."""
    while node.op == "call_module" or _aliases(source(node) if is_call(node, "getitem") else node):
        node = source(node)
    return node


def _aliases(node: Node) -> bool:
    return bool(schema(node) and schema(node).returns and schema(node).returns[0].alias_info)


def written_buffers(module: GraphModule) -> set[str]:
    return {str(node.target) for node in _overwritten(module) if node.op == "get_attr"}


def _overwritten(module: GraphModule) -> set[Node]:
    return {storage(source(node)) for node in calls(module) if mutates(node) and node.all_input_nodes}


def live_state(module: GraphModule) -> list[str]:
    """Lists the buffers that a call writes, and whose earlier contents it uses."""
    written = written_buffers(module)

    def is_read(node: Node) -> bool:
        overwrites = {user for user in node.users if mutates(user) and is_call(user, "copy") and user.args[0] is node}
        return any(is_read(user) if qdq.is_conversion(user) else True for user in node.users.keys() - overwrites)

    buffers = module.graph.find_nodes(op="get_attr")
    if handovers.calls(module):
        buffers = list(map(buffer_behind, handovers.calls(module, handovers.READ)))
    return sorted({node.target for node in buffers if node.target in written and is_read(node)})


def buffer_behind(handover: Node) -> Node:
    """Finds the buffer that holds the state which a method reads or writes."""
    while handover.op != "get_attr":
        handover = source(handover)
    return handover


def event_buffer(module: GraphModule) -> Node | None:
    """Finds the buffer that holds the current event. Only an iteration with commands has one."""
    events = (node.args[2] for node in module.graph.find_nodes(op="call_function", target=handovers.WRITE))
    return next((event for event in events if isinstance(event, Node)), None)


def constants(module: GraphModule, lifted: Container[str] = ()) -> set[Node]:
    """Finds the nodes that depend on no input, state or chance. `lifted` names the placeholders that are weights."""
    written, overwritten = written_buffers(module), _overwritten(module)
    found = {node for node in module.graph.find_nodes(op="placeholder") if node.name in lifted}
    for node in module.graph.nodes:
        pure = node.op == "call_module" or ((schema(node) or is_call(node, "getitem")) and not node.is_impure())
        pure = pure and storage(node) not in overwritten and node.target not in handovers.ALL
        if (node.op == "get_attr" and node.target not in written) or (pure and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def reachable(start: Node, neighbours: Callable[[Node], list[Node]]) -> list[Node]:
    found, pending = {start: None}, [start]
    while pending:
        new = [node for node in neighbours(pending.pop()) if node not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


def erase_unread(nodes: Iterable[Node]) -> None:
    """Erases the unread among some nodes. Dead-code elimination would keep in-place writes and asserted nodes."""
    for node in sorted(set(nodes), reverse=True):
        if not users(node):
            for dead in (*node.users, node):
                node.graph.erase_node(dead)


def unlift(program: ExportedProgram) -> GraphModule:
    """Makes a program a plain module that takes positional tensors, and gives a tensor or a tuple of them."""
    module = program.module(check_guards=False)
    graph = module.graph
    if program.call_spec.out_spec and program.call_spec.out_spec.is_leaf():
        graph.output_node().args = (outputs(module)[0],)
    graph.set_codegen(CodeGen())
    return GraphModule(module, graph)


def export(module: GraphModule) -> ExportedProgram:
    placeholders = list(map(value, module.graph.find_nodes(op="placeholder")))
    examples = tuple(torch.zeros(sizes.greatest(x), dtype=x.dtype) for x in placeholders)
    varying = sizes.for_export(examples, map(sizes.axes, placeholders))
    return torch.export.export(module, examples, dynamic_shapes=varying, strict=False)


def save(program: ExportedProgram, folder: Path) -> None:
    program.example_inputs = None  # they would be pickled
    _number_ancestors(program.graph)
    with (folder / GRAPH).open("wb") as file:
        torch.export.save(program, file)


def _number_ancestors(graph: torch.fx.Graph) -> None:
    """Debug handles follow each node's oldest ancestor, whose graph is known by its memory address."""
    numbers: dict[int, int] = {}
    for node in graph.nodes:
        if sources := node.meta.get("from_node"):
            while sources[-1].from_node:
                sources = sources[-1].from_node
            oldest, number = NodeSource(None), numbers.setdefault(sources[-1].graph_id, len(numbers))
            oldest.node_info = NodeSource.NodeInfo(sources[-1].name, "", number)
            node.meta["from_node"] = [oldest]


def load(artifact: Artifact) -> ExportedProgram:
    with (artifact.folder / GRAPH).open("rb") as file:
        program = torch.export.load(file)
    for stored in (program.state_dict, program.constants):  # as views, they would be much slower to trace
        stored.update({name: x.detach() for name, x in stored.items() if isinstance(x, Tensor) and x._is_view()})
    return program
