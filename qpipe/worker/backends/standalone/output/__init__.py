"""Writes a compiled program as C files."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from qpipe import c_api
from qpipe.c_api import literals
from qpipe.c_api.names import Naming
from qpipe.facts import Origin
from qpipe.worker.backends.standalone.kernels import functions
from qpipe.worker.backends.standalone.kernels.functions import CFunction
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelUse
from qpipe.worker.backends.standalone.output.weights import WeightStruct
from qpipe.worker.backends.standalone.program import CompiledMethod, CompiledProgram, origins
from qpipe.worker.backends.tosa.graph import Array

_TEMPLATES = c_api.TEMPLATES.overlay(
    loader=jinja2.ChoiceLoader([jinja2.FileSystemLoader(Path(__file__).parent), c_api.LOADER])
)
_OF_LIBM = re.compile(r"\b(INFINITY|NAN|(ceil|cos|erf|exp|floor|log|pow|sin|sqrt|tanh)f)\b")


class SourceWriter:
    def __init__(self, program: CompiledProgram) -> None:
        self._program, self.weights = program, WeightStruct()
        self._functions = functions.functions(use for method in program.methods for use in method.uses)
        self._kernels = "\n\n".join(map(str, self._functions.values()))
        self.needs_libm = bool(_OF_LIBM.search(self._kernels))
        self._calls = [list(self._method_calls(method)) for method in program.methods]
        self._state = [
            {"offset": offset, "bytes": values.nbytes, "member": self.weights.add("state", _period(values))}
            for offset, values in program.initial.items()
            if values.view(np.uint8).any()
        ]

    def files(self, naming: Naming) -> list[str]:
        return list(_templates(naming))

    def render(self, naming: Naming, values: Mapping[str, Any]) -> dict[str, str]:
        """Gives the text of each file by its name. `values` describe the interface."""
        own = {
            "helpers": functions.helpers(self._kernels),
            "kernels": self._kernels,
            "needs_libm": self.needs_libm,
            "has_floats": "float" in self._kernels,
            "calls": self._calls,
            "weights": self.weights,
            "state": self._state,
        }
        return {name: _TEMPLATES.get_template(x).render({**values, **own}) for name, x in _templates(naming).items()}

    def _method_calls(self, method: CompiledMethod) -> Iterator[dict[str, str]]:
        for call, use in zip(method.plan.calls, method.uses, strict=True):
            layers, function = origins(call, method.graph), self._functions[use.kernel]
            arguments = [*self._pointers(method, use, layers), *function.layer(use)]
            yield {"layers": _comment(layers), "statement": _statement(function, arguments)}

    def _pointers(self, method: CompiledMethod, use: KernelUse, layers: list[Origin]) -> Iterator[str]:
        for variable, (buffer, start) in zip(use.kernel.pointers, use.pointers, strict=True):
            if buffer.values is None:
                offset = self._program.offset(method, buffer) + start * buffer.element_bytes
                yield f"AT({C_TYPES[buffer.dtype]}, {offset})"
            else:
                layer = literals.identifier(f"{layers[0].module or layers[0].op}" if layers else "", "layer")
                member = self.weights.add(f"{layer}_{variable.name}", buffer.values)
                yield f"weights->{member}" + (f" + {start}" if start else "")


def _templates(naming: Naming) -> dict[str, str]:
    """Names the template of each file."""
    files = {naming.header: "model.h", f"{naming.stem}.c": "program.c"}
    files |= {f"{naming.stem}_{part}": part for part in ("api.h", "api.c", "program.h", "weights.c")}
    return {name: f"{template}.jinja" for name, template in files.items()}


def _comment(layers: list[Origin]) -> str:
    texts = dict.fromkeys(f"{x.op} in {x.module}" if x.module else x.op for x in layers)
    return literals.comment(", ".join(texts) or "an input, an output or state")


def _statement(function: CFunction, arguments: list[str]) -> str:
    if function.may_fail:
        return functions.wrapped(f"      return {function.name}(", arguments, ");")
    return functions.wrapped(f"      {function.name}(", arguments, ");") + "\n      break;"


def _period(values: Array) -> Array:
    """Gives only the first element if all are the same."""
    flat = values.ravel()
    return flat[:1] if flat.tobytes() == flat[:1].tobytes() * flat.size else flat
