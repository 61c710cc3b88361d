"""Renders the C interface of a program, which is the same under every runtime."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from qpipe.c_api import literals, names
from qpipe.facts import Axis, Port, places
from qpipe.facts.lifetimes import aligned
from qpipe.facts.numerics import FeedFacts
from qpipe.facts.program import Method, ProgramFacts, Tensor
from qpipe.facts.signature import ProgramSignature

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}
_HERE = Path(__file__).parent
LOADER = jinja2.FileSystemLoader([_HERE / "templates", *_HERE.parent.glob("worker/backends/*/firmware")])
TEMPLATES = jinja2.Environment(
    loader=LOADER,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters |= {name: getattr(literals, name) for name in literals.__all__}
TEMPLATES.filters |= {"aligned": aligned, "in_macros": names.in_macros}


def describe(
    naming: names.Naming, program: ProgramFacts, signature: ProgramSignature, fed: FeedFacts | None
) -> dict[str, Any]:
    """Gives the values that templates need to name a program's methods, inputs and outputs."""
    scopes, starts = names.scopes(naming.symbol, signature), fed.starts if fed else {}
    return dict(naming) | {
        "prefix": naming.symbol.upper(),
        "program": program,
        "varies": signature.varies,
        "methods": [_method(x, signature, scopes) | {"calls": program.calls(x.name)} for x in program.methods],
        "starts": [_input(signature, at, scopes) | {"bytes": bytes.fromhex(x)} for at, x in starts.items()],
    }


def _method(method: Method, signature: ProgramSignature, scopes: dict[str, names.Scope]) -> dict[str, Any]:
    return {
        "name": method.name,
        "symbol": scopes[method.name].symbol,
        "prefix": scopes[method.name].prefix,
        "feeds": [
            _input(signature, signature.feeds[place], scopes) | {"output": index}
            for index, place in enumerate(places(signature.outputs, method.name))
            if place in signature.feeds
        ],
        "sizes": _sizes(signature.only(method.name).inputs),
        "sides": {
            "input": list(_ports(signature.inputs, method.name, method.inputs)),
            "output": list(_ports(signature.outputs, method.name, method.outputs)),
        },
    }


def _sizes(inputs: list[Port]) -> dict[str, list[tuple[int, Axis]]]:
    """Maps each size that varies to the inputs and the axes that have it."""
    found: dict[str, list[tuple[int, Axis]]] = {}
    for index, port in enumerate(inputs):
        for axis in port.varies:
            found.setdefault(axis.name, []).append((index, axis))
    return found


def _input(signature: ProgramSignature, place: int, scopes: dict[str, names.Scope]) -> dict[str, Any]:
    """Returns the prefixes of the functions and the macros for an input of any method."""
    method = signature.inputs[place].method
    number = places(signature.inputs, method).index(place)
    return {"input": f"{scopes[method].symbol}_input_{number}", "macro": f"{scopes[method].prefix}_INPUT_{number}"}


def _ports(ports: list[Port], method: str, tensors: list[Tensor]) -> Iterator[dict[str, Any]]:
    """Describes a method's ports. Types and orders come from the .pte, and what they mean from the graph."""
    for place, tensor in zip(places(ports, method), tensors, strict=False):
        port = ports[place]
        yield dict(port) | {
            "place": place,
            "name": literals.identifier(port.name),
            "tensor": tensor,
            "c_type": _C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t"),
            "limits": port.limits,
            "is_real": bool(port.scale) or tensor.dtype == "float32",
        }
