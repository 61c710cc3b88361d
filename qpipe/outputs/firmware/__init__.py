"""Generates the C, headers and CMake through which a program gets into firmware."""

import functools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from qpipe import targets
from qpipe.cache.keys import PACKAGE
from qpipe.checks import Evidence
from qpipe.facts import Axis, Port, places, requirements
from qpipe.facts.lifetimes import ALIGNMENT, aligned
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import FeedFacts, SelfTestFacts
from qpipe.facts.program import Method, ProgramFacts, Tensor
from qpipe.facts.signature import ProgramSignature
from qpipe.outputs.firmware import arrays, literals, names
from qpipe.outputs.folder import Content, Stored
from qpipe.pipeline.session import Session

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}
_CACHE_LINE = 32
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(
        [Path(__file__).with_name("templates"), *PACKAGE.glob("worker/backends/*/firmware")]
    ),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {name: getattr(literals, name) for name in literals.__all__}
_TEMPLATES.filters |= {"aligned": aligned, "in_macros": names.in_macros}


def render(evidence: Evidence, pte: Stored, calls: Path | None, session: Session) -> dict[str, Content]:
    """Renders the files that the spec's `outputs` ask for, by name. `calls` is the self-test's file."""
    spec, program, lowered = evidence.spec, evidence[ProgramFacts], evidence[LowerFacts]
    symbol, stem, header = names.symbol(spec), names.stem(spec), names.header(spec)
    scopes, fed = names.scopes(symbol, lowered), evidence.get(FeedFacts) or FeedFacts(starts={})
    npu = spec.target.family.npu_setting(spec.target) if program.delegates else None
    release, lacking = requirements.executorch(program)
    values = _linking(program) | {
        "stem": stem,
        "header": header,
        "symbol": symbol,
        "prefix": symbol.upper(),
        "target": spec.target,
        "npu": npu,
        "temp_alignment": _CACHE_LINE if npu else ALIGNMENT,
        "program": program,
        "varies": lowered.varies,
        "bytes": arrays.PLACE,
        "methods": [_method(method, lowered, scopes) for method in program.methods],
        "starts": [_input(lowered, at, scopes) | {"bytes": bytes.fromhex(x)} for at, x in fed.starts.items()],
        "requires": requirements.of(program),
        "release": release,
        "lacking": lacking,
        "firmware": spec.firmware,
        "has_api": bool(calls),
    }
    files = {}
    if calls or "c-array" in spec.outputs:
        files = {header: "model.h", f"{stem}.c": "model.c", f"{stem}.cmake": "model.cmake"}
    if calls:
        files |= {f"{stem}_api.h": "api.h", f"{stem}_api.cpp": "api.cpp"}
        test, crc = evidence[SelfTestFacts], functools.reduce(lambda so_far, x: zlib.crc32(x, so_far), pte.chunks(), 0)
        values |= {"self_test": test, "calls": calls.read_bytes() if test.calls else b"", "crc": crc}
    if "model-pte-header" in spec.outputs:
        files["model_pte.h"] = "model_pte.h"
    texts = {name: _TEMPLATES.get_template(f"{template}.jinja").render(values) for name, template in files.items()}
    return {name: arrays.filled(x, pte, session) if arrays.PLACE in x else x.encode() for name, x in texts.items()}


def _linking(program: ProgramFacts) -> dict[str, Any]:
    used = {delegate.backend for delegate in program.delegates}
    return {
        "kernels": {op: library for op in program.operators if (library := targets.kernel_library(op))},
        "kernel_libraries": [x for x in targets.KERNEL_LIBRARIES if any(map(x.has, program.operators))],
        "backends": [x for x in targets.delegate_kinds().values() if x.id in used and x.library],
        "has_primitives": any(call.is_primitive for call in program.instructions()),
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
