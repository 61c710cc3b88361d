"""Writes a compiled program as C files."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from qpipe import c_api
from qpipe.c_api import literals as literals
from qpipe.c_api.names import Naming
from qpipe.facts import Origin as Origin
from qpipe.worker.backends.standalone.kernels import functions
from qpipe.worker.backends.standalone.kernels.functions import CFunction as CFunction
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES as C_TYPES
from qpipe.worker.backends.standalone.kernels.writer import KernelUse as KernelUse
from qpipe.worker.backends.standalone.output.calls import CallWriter
from qpipe.worker.backends.standalone.output.weights import WeightStruct
from qpipe.worker.backends.standalone.program import CompiledMethod, CompiledProgram
from qpipe.worker.backends.standalone.program import origins as origins
from qpipe.worker.backends.tosa.graph import Array

_TEMPLATES = c_api.TEMPLATES.overlay(
    loader=jinja2.ChoiceLoader([jinja2.FileSystemLoader(Path(__file__).parent), c_api.LOADER])
)
_OF_LIBM = re.compile(r"\b(INFINITY|NAN|(ceil|cos|erf|exp|floor|log|pow|sin|sqrt|tanh)f)\b")


class SourceWriter:
    def __init__(self, program: CompiledProgram) -> None:
        self._program, self.weights = program, WeightStruct()
        self._functions = functions.functions(use for x in program.methods for uses in x.uses for use in uses)
        routines = dict.fromkeys(routine for kernel in self._functions for routine in kernel.routines)
        self._kernels = "\n\n".join([*routines, *map(str, self._functions.values())])
        self._chains: list[str] = []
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
        helpers = functions.helpers("".join([self._kernels, *self._chains]))
        own = {
            "helpers": helpers,
            "chains": self._chains,
            "isa": self._program.isa,
            "has_intrinsics": bool(re.search(r"q_s\d", "".join([self._kernels, *helpers]))),
            "kernels": self._kernels,
            "needs_libm": self.needs_libm,
            "has_floats": "float" in self._kernels,
            "calls": self._calls,
            "weights": self.weights,
            "state": self._state,
        }
        return {name: _TEMPLATES.get_template(x).render({**values, **own}) for name, x in _templates(naming).items()}

    def _method_calls(self, method: CompiledMethod) -> Iterator[dict[str, str]]:
        for number, chain in enumerate(method.plan.chains):
            writer = CallWriter(self._program, method, number, self._functions, self.weights)
            if chain.clocks:
                self._chains.append(writer.by_rows())
                statement = f"      chain_{len(self._chains)}(arena, weights);\n      break;"
                yield {"layers": f"from {writer.comment(0)}, by rows", "statement": statement}
            else:
                yield {"layers": writer.comment(0), "statement": writer.whole()}


def _templates(naming: Naming) -> dict[str, str]:
    """Names the template of each file."""
    files = {naming.header: "model.h", f"{naming.stem}.c": "program.c"}
    files |= {f"{naming.stem}_{part}": part for part in ("api.h", "api.c", "program.h", "weights.c")}
    return {name: f"{template}.jinja" for name, template in files.items()}


def _period(values: Array) -> Array:
    """Gives only the first element if all are the same."""
    flat = values.ravel()
    return flat[:1] if flat.tobytes() == flat[:1].tobytes() * flat.size else flat
