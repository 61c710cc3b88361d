"""The C, headers and CMake through which a program gets into firmware."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import jinja2

from qpipe import targets
from qpipe.facts import Port, cmsis
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts, Tensor
from qpipe.spec.sections import Spec

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}
_INCLUDED = ("stdint", "stdint-gcc", "features", "features-time64", "stdc-predef")
"""What the header itself needs, and so may not be named as."""
_STANDARD_HEADERS = (
    *("assert", "complex", "ctype", "errno", "fenv", "float", "inttypes", "iso646", "limits", "locale", "math"),
    *("setjmp", "signal", "stdalign", "stdarg", "stdatomic", "stdbool", "stddef", "stdio", "stdlib", "stdnoreturn"),
    *("string", "strings", "tgmath", "threads", "time", "uchar", "unistd", "wchar", "wctype"),
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def identifier(name: str) -> str:
    """The only form in which a name from the spec reaches generated code."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_").lower()
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def render(spec: Spec, pte: bytes, program: ProgramFacts, lowered: LowerFacts) -> dict[str, bytes]:
    """The files that the spec's `outputs` ask for, by name."""
    # The name is also in an #include, so only a plain one is kept as it is.
    stem = spec.name if re.fullmatch(r"[A-Za-z0-9][\w.+-]*", spec.name, re.ASCII) else identifier(spec.name)
    is_taken = stem.lower() in _INCLUDED or (stem.lower() == "model_pte" and "model-pte-header" in spec.outputs)
    header = f"{stem}_model.h" if is_taken else f"{stem}.h"
    used = {delegate.backend for delegate in program.delegates}
    kernels = [x for x in targets.KERNEL_LIBRARIES if any(map(x.has, program.operators))]
    backends = [x for x in targets.delegate_kinds().values() if x.id in used]
    values = {
        "stem": stem,
        "header": header,
        "hides_a_header": not is_taken and stem.lower() in _STANDARD_HEADERS,
        "symbol": identifier(spec.name),
        "prefix": identifier(spec.name).upper(),
        "target": spec.target.name,
        "isa": spec.target.instruction_set,
        "core": spec.target.core,
        "program": program,
        "rows": [", ".join(f"0x{byte:02x}" for byte in pte[start : start + 16]) for start in range(0, len(pte), 16)],
        "sides": {
            "input": list(_ports(lowered.inputs, program.main.inputs)),
            "output": list(_ports(lowered.outputs, program.main.outputs)),
        },
        "requires": {identifier(name).upper(): version for name, version in cmsis.requirements(program).items()},
        "firmware": spec.firmware,
        "kernel_libraries": list(dict.fromkeys(x.library for x in kernels)),
        "backend_libraries": [x.library for x in backends if x.library],
    }
    files = {}
    if "c-array" in spec.outputs:
        files = {header: "model.h", f"{stem}.c": "model.c", f"{stem}.cmake": "model.cmake"}
    if "model-pte-header" in spec.outputs:
        files["model_pte.h"] = "model_pte.h"
    return {
        name: _TEMPLATES.get_template(f"{template}.jinja").render(values).encode() for name, template in files.items()
    }


def _ports(ports: list[Port], tensors: list[Tensor]) -> Iterator[dict[str, Any]]:
    """Types and orders are the file's own; the graph adds what they mean."""
    for port, tensor in zip(ports, tensors, strict=False):
        yield {
            "name": identifier(port.name),
            "tensor": tensor,
            "c_type": _C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t"),
            "scale": None if port.scale is None else f"{port.scale:.9e}f",
            "zero_point": port.zero_point,
        }
