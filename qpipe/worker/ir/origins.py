"""Ties each node, however often it is decomposed and retraced, to the call in the model that it came from.

A node's stack trace is the one piece of metadata that every pass and `torch.export.save` carry along, so the origin
is written there, as a frame of its own. That also keeps paths and line numbers out of the cache's keys.
"""

import re
from collections.abc import Callable, Iterable
from urllib.parse import quote, unquote

from torch.fx import GraphModule, Node

from qpipe.facts import Lines, Origin
from qpipe.facts.operators import plain_name
from qpipe.spec.interface_section import FORWARD, label
from qpipe.worker.ir import names

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in ')
_STAMP = re.compile(r'File "([^"]*)", line (\d+), in qpipe/([\w.]+)/(\w*)/(\S*)')


def op_name(node: Node) -> str:
    schema = getattr(node.target, "_schema", None)
    return plain_name(schema.name if schema else getattr(node.target, "__name__", str(node.target)))


def stamp(
    module: GraphModule, source_line: Callable[[list[tuple[str, str]]], tuple[str, int]], method: str = FORWARD
) -> Lines:
    """Gives each node its origin. `source_line` picks a line from the node's stack, which stays out of the graph."""
    lines = {}
    for node in module.graph.nodes:
        if node.op in ("call_function", "placeholder"):
            name = label(method, node.name)
            lines[name] = source_line(_FRAME.findall(node.meta.get("stack_trace") or ""))
            paths = [names.decoded(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
            op = op_name(node) if node.op == "call_function" else "input"
            _write(node, Origin(node=name, op=op, module=paths[-1] if paths else ""))
        else:
            node.meta.pop("stack_trace", None)
    return lines


def locate(module: GraphModule, lines: Lines) -> None:
    """Puts the source lines back, for a tool of ExecuTorch's that shows them."""
    for node in module.graph.nodes:
        if (origin := of(node)) and (place := lines.get(origin.node)):
            _write(node, origin.model_copy(update={"file": place[0], "line": place[1]}))


def _write(node: Node, origin: Origin) -> None:
    function = f"qpipe/{origin.node}/{origin.op}/{quote(origin.module)}"
    node.meta["stack_trace"] = (
        f'File "{quote(origin.file or "")}", line {origin.line or 0}, in {function}\n    {origin.op}'
    )


def of(node: Node) -> Origin | None:
    if not (match := _STAMP.search(node.meta.get("stack_trace") or "")):
        return None
    file, line, name, op, module = match.groups()
    return Origin(node=name, op=op, module=unquote(module), file=unquote(file) or None, line=int(line) or None)


def nearest(node: Node) -> Origin | None:
    """Gives a node's origin. If it has none, it gives that of what feeds it, or else of what it feeds."""
    for neighbours in (lambda node: node.all_input_nodes, lambda node: list(node.users)):
        current: Node | None = node
        while current:
            if origin := of(current):
                return origin
            current = next(iter(neighbours(current)), None)
    return None


def lineage(module: GraphModule) -> dict[Origin | None, list[str]]:
    """Records the stamps of each call's inputs, for `restore`."""
    return {of(node): [x.meta["stack_trace"] for x in node.all_input_nodes if of(x)] for node in module.graph.nodes}


def restore(module: GraphModule, before: dict[Origin | None, list[str]]) -> None:
    """Some passes replace a node without its metadata. The replacement is the input that its user has lost."""
    present = {node.meta.get("stack_trace", "").partition("\n")[0] for node in module.graph.nodes}
    for node in reversed(module.graph.nodes):
        if node.op == "call_function" and not of(node):
            lost = (
                stamp
                for user in node.users
                for stamp in before.get(of(user), ())
                if stamp.partition("\n")[0] not in present
            )
            if stamp := next(lost, None):
                node.meta["stack_trace"] = stamp


def distinct(nodes: Iterable[Node]) -> list[Origin]:
    return list(dict.fromkeys(filter(None, map(of, nodes))))


def call_of(node: Node) -> str | None:
    """Names the model's call for an error, which then gets that call's line."""
    return origin.node if (origin := of(node)) else None
