"""Tie each node, however often it is decomposed and retraced, to the call in the model that it came from.

A node's stack trace is the one piece of metadata that every pass and `torch.export.save` carry along, so the origin
is written there, as a frame of its own. That also keeps this machine's paths out of the cache.
"""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from torch.fx import GraphModule, Node

from qpipe.facts import Origin
from qpipe.facts.operators import plain_name
from qpipe.worker import usercode

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in ')
_STAMP = re.compile(r'File "([^"]*)", line (\d+), in qpipe/(\w+)/(\w*)/(\S*)')


def op_name(node: Node) -> str:
    return plain_name(getattr(node.target, "__name__", str(node.target)))


def stamp(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op not in ("call_function", "placeholder"):
            continue
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        local = [frame for frame in frames if usercode.is_local(frame[0])]
        library = [frame for frame in frames if not re.search(r"-packages/torch(ao)?/|^<|/qpipe/worker/", frame[0])]
        file, line = (local or library or [("", 0)])[-1]
        path = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        op = op_name(node) if node.op == "call_function" else "input"
        function = f"qpipe/{node.name}/{op}/{quote(path[-1] if path else '')}"
        node.meta["stack_trace"] = f'File "{quote(usercode.shown(file))}", line {line}, in {function}\n    {op}'


def of(node: Node) -> Origin | None:
    if not (match := _STAMP.search(node.meta.get("stack_trace") or "")):
        return None
    file, line, name, op, module = match.groups()
    return Origin(node=name, op=op, module=unquote(module), file=unquote(file) or None, line=int(line) or None)


def nearest(node: Node) -> Origin | None:
    """For a node that a pass made up, the origin of what feeds it, or failing that of what it feeds."""
    for step in (lambda node: node.all_input_nodes, lambda node: list(node.users)):
        current: Node | None = node
        while current:
            if origin := of(current):
                return origin
            current = next(iter(step(current)), None)
    return None


def distinct(nodes: Iterable[Node]) -> list[Origin]:
    return list(dict.fromkeys(filter(None, map(of, nodes))))
