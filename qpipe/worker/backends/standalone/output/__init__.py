"""Writes a compiled program as C files."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from qpipe import c_api
from qpipe.c_api import literals as literals
from qpipe.c_api.names import Naming
from qpipe.cache.keys import digest
from qpipe.facts import Origin as Origin
from qpipe.facts.lifetimes import ALIGNMENT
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
_OF_LIBM = re.compile(r"\b(INFINITY|NAN|(ceil|cos|erf|exp|floor|pow|sin|sqrt|tanh)f)\b")


class SourceWriter:
    def __init__(self, program: CompiledProgram, naming: Naming, *, has_npu: bool, is_separate: bool) -> None:
        self._program, self.weights = program, WeightStruct()
        parts = [
            "api.h",
            "api.c",
            "program.h",
            *([] if is_separate else ["weights.c"]),
            *(["npu.c"] if has_npu else []),
        ]
        self._templates = {naming.header: "model.h", f"{naming.stem}.c": "program.c"}
        self._templates |= {f"{naming.stem}_{part}": part for part in parts}
        self.weights_file = f"{naming.stem}_weights.bin" if is_separate else None
        self._functions = functions.functions(use for x in program.methods for uses in x.uses for use in uses)
        routines = dict.fromkeys(routine for kernel in self._functions for routine in kernel.routines)
        self._kernels = "\n\n".join([*routines, *map(str, self._functions.values())])
        self._chains: list[str] = []
        self.needs_libm = bool(_OF_LIBM.search("".join([self._kernels, *functions.helpers(self._kernels)])))
        self._calls = [list(self._method_calls(method)) for method in program.methods]
        self._state = [
            {
                "offset": offset - program.transient_bytes,
                "bytes": values.nbytes,
                "member": self.weights.add("state", _period(values)),
            }
            for offset, values in program.initial.items()
            if any(values.tobytes())
        ]

    @property
    def files(self) -> list[str]:
        return [*self._templates, *filter(None, [self.weights_file])]

    def render(self, values: Mapping[str, Any], without_figures: Mapping[str, Any]) -> dict[str, bytes]:
        """Gives each file by its name. Both mappings describe the interface, the second without digest or figures."""
        if not self.weights_file:
            return self._texts(values, crc=self.weights.crc, code_id=0)
        # Weights belong to any code that differs in nothing but them.
        code_id = int(digest([digest(x) for x in self._texts(without_figures, crc=0, code_id=0).values()])[:16], 16)
        return self._texts(values, crc=self.weights.crc, code_id=code_id) | {
            self.weights_file: self.weights.file(code_id)
        }

    def _texts(self, values: Mapping[str, Any], **marks: int) -> dict[str, bytes]:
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
            "is_separate": bool(self.weights_file),
            "state": self._state,
            "temp_alignment": ALIGNMENT,
        }
        templates = {name: _TEMPLATES.get_template(f"{x}.jinja") for name, x in self._templates.items()}
        return {name: template.render({**values, **own, **marks}).encode() for name, template in templates.items()}

    def _method_calls(self, method: CompiledMethod) -> Iterator[dict[str, str]]:
        for number, chain in enumerate(method.plan.chains):
            writer = CallWriter(self._program, method, number, self._functions, self.weights)
            if chain.clocks:
                self._chains.append(writer.by_rows())
                statement = f"      chain_{len(self._chains)}(arena, weights);\n      break;"
                yield {"layers": f"from {writer.comment(0)}, by rows", "statement": statement}
            else:
                yield {"layers": writer.comment(0), "statement": writer.whole()}


def _period(values: Array) -> Array:
    """Gives only the first element if all are the same."""
    flat = values.ravel()
    return flat[:1] if flat.tobytes() == flat[:1].tobytes() * flat.size else flat
