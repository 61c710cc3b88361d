"""Pairs outputs with the inputs that firmware copies them to, as the spec says or as the graph suggests."""

import re
from collections.abc import Mapping

from torch.fx import GraphModule

from qpipe.errors import UsageError, suggest
from qpipe.facts import Port
from qpipe.facts.signature import ProgramSignature
from qpipe.spec.interface_section import key_of
from qpipe.worker.ir import graphs

_NAMES_OF_STATE = re.compile(r"^[hc]x?_?\d*$|state|hidden|cell|cache|memory|carry|buffer|hist|prev|past", re.IGNORECASE)


def tied(signature: ProgramSignature, feeds: Mapping[str, str]) -> ProgramSignature:
    """Checks `feeds`, which goes by port labels, and records it in the signature."""
    inputs, outputs = ({port.label: port for port in side} for side in (signature.inputs, signature.outputs))
    for name, fed in feeds.items():
        key = key_of("outputs", name, signature.methods)
        if name not in outputs:
            raise UsageError(f'the model has no output "{name}"', hint=suggest(name, outputs), key=key)
        if fed not in inputs:
            raise UsageError(f'the model has no input "{fed}"', hint=suggest(fed, inputs), key=(*key, "feeds"))
        if inputs[fed].varies or outputs[name].varies:
            hint = "keep state at a fixed size, with a position or a mask beside it"
            raise UsageError(f'"{name}" cannot feed "{fed}", since a size varies', hint=hint, key=(*key, "feeds"))
        if _kind(outputs[name]) != _kind(inputs[fed]):
            message = f'"{name}" is {_kind(outputs[name])}, so it cannot feed "{fed}", which is {_kind(inputs[fed])}'
            raise UsageError(message, key=(*key, "feeds"))
        if (first := next(x for x in feeds if feeds[x] == fed)) != name:
            raise UsageError(f'"{first}" and "{name}" both feed "{fed}"', key=(*key, "feeds"))
    marked = [port.model_copy(update={"feeds": feeds.get(port.label)}) for port in signature.outputs]
    return signature.model_copy(update={"outputs": marked})


def _kind(port: Port) -> str:
    return f"{port.dtype}{port.shape}"


def untied(graph: GraphModule, method: ProgramSignature, fed: set[str]) -> dict[str, str]:
    """Finds outputs that look like state for an input, though the spec does not tie the two.

    State comes last on both sides, has one shape on both, and is computed from itself and from some other input. That
    is also true of `a + b`. So the input has to be named like state, or be unlike the first and have an output beside
    its own.
    """
    placeholders = graph.graph.find_nodes(op="placeholder")
    free = {node: port for node, port in zip(placeholders, method.inputs, strict=True) if port.label not in fed}
    found = {}
    for result, output in reversed(list(zip(graphs.outputs(graph), method.outputs, strict=True))):
        sources = set(placeholders).intersection(graphs.reachable(result, lambda x: x.all_input_nodes))
        for node, port in reversed(free.items()):
            is_unlike = port.shape != method.inputs[0].shape and len(method.outputs) > 1
            is_likely = (is_unlike or _NAMES_OF_STATE.search(port.name)) and "float" in port.dtype and not port.varies
            if is_likely and not output.feeds and _kind(port) == _kind(output) and {node} < sources:
                found[output.label] = free.pop(node).label
                break
    return dict(reversed(found.items()))
