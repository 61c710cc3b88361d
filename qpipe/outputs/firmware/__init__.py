"""The C, headers and CMake through which a program gets into firmware."""

import functools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from qpipe import targets
from qpipe.checks import Evidence
from qpipe.facts import FORWARD, Axis, Port, cmsis, places
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import SelfTestFacts
from qpipe.facts.program import Method, ProgramFacts, Tensor
from qpipe.facts.signature import Signature
from qpipe.outputs.firmware import arrays, literals
from qpipe.outputs.folder import Content, Stored
from qpipe.pipeline.session import Session

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}
_INCLUDED = ("stdint", "stdint-gcc", "features", "features-time64", "stdc-predef")
"""What the header itself needs, and so may not be named as."""
_STANDARD_HEADERS = (
    *("assert", "complex", "ctype", "errno", "fenv", "float", "inttypes", "iso646", "limits", "locale", "math"),
    *("setjmp", "signal", "stdalign", "stdarg", "stdatomic", "stdbool", "stddef", "stdio", "stdlib", "stdnoreturn"),
    *("string", "strings", "tgmath", "threads", "time", "uchar", "unistd", "wchar", "wctype"),
)
_VERBS = ("set", "get", "quantize", "dequantize")
"""The functions of a method of such a name would have the names of `forward`'s."""
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {name: getattr(literals, name) for name in literals.__all__}


def render(evidence: Evidence, pte: Stored, calls: Path | None, session: Session) -> dict[str, Content]:
    """The files that the spec's `outputs` ask for, by name. `calls` is the self-test's file."""
    spec, program, lowered = evidence.spec, evidence[ProgramFacts], evidence[LowerFacts]
    symbol = literals.identifier(spec.name)
    # The name is also in an #include, so only a plain one is kept as it is.
    stem = spec.name if re.fullmatch(r"[A-Za-z0-9][\w.+-]*", spec.name, re.ASCII) else symbol
    is_taken = stem.lower() in _INCLUDED or (stem.lower() == "model_pte" and "model-pte-header" in spec.outputs)
    header = f"{stem}_model.h" if is_taken else f"{stem}.h"
    values = _linking(program) | {
        "stem": stem,
        "header": header,
        "hides_a_header": not is_taken and stem.lower() in _STANDARD_HEADERS,
        "symbol": symbol,
        "prefix": symbol.upper(),
        "target": spec.target,
        "npu": spec.target.family.npu_setting(spec.target) if program.delegates else None,
        "program": program,
        "varies": lowered.varies,
        "bytes": arrays.PLACE,
        "methods": [_method(method, lowered, symbol) for method in program.methods],
        "requires": cmsis.requirements(program),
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
        "has_primitives": any(step.is_primitive for step in program.instructions()),
    }


def _method(method: Method, signature: Signature, symbol: str) -> dict[str, Any]:
    own = _symbol(symbol, method.name)
    feeds = []
    for index, place in enumerate(places(signature.outputs, method.name)):
        if place in signature.feeds:
            fed = signature.inputs[position := signature.feeds[place]]
            number = places(signature.inputs, fed.method).index(position)
            feeds.append({"output": index, "input": f"{_symbol(symbol, fed.method)}_input_{number}"})
    return {
        "name": method.name,
        "symbol": own,
        "prefix": own.upper(),
        "feeds": feeds,
        "sizes": _sizes(signature.only(method.name).inputs),
        "sides": {
            "input": list(_ports(signature.inputs, method.name, method.inputs)),
            "output": list(_ports(signature.outputs, method.name, method.outputs)),
        },
    }


def _sizes(inputs: list[Port]) -> dict[str, list[tuple[int, Axis]]]:
    """For each size that varies, the inputs and the axes that have it."""
    found: dict[str, list[tuple[int, Axis]]] = {}
    for index, port in enumerate(inputs):
        for axis in port.varies:
            found.setdefault(axis.name, []).append((index, axis))
    return found


def _symbol(program: str, method: str) -> str:
    if method == FORWARD:
        return program
    return f"{program}_{method}_method" if method.lower() in _VERBS else f"{program}_{method}"


def _ports(ports: list[Port], method: str, tensors: list[Tensor]) -> Iterator[dict[str, Any]]:
    """Types and orders are the file's own; the graph adds what they mean."""
    for place, tensor in zip(places(ports, method), tensors, strict=False):
        port = ports[place]
        yield {
            "place": place,
            "varies": bool(port.varies),
            "name": literals.identifier(port.name),
            "tensor": tensor,
            "c_type": _C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t"),
            "scale": port.scale,
            "zero_point": port.zero_point,
            "layout": port.layout,
            "mean": port.mean,
            "std": port.std,
            "limits": port.limits,
            "is_real": bool(port.scale) or tensor.dtype == "float32",
        }
