"""Collects the parts of a kernel. Its numbers are named parameters, so that layers which differ in those share it."""

import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from qpipe.worker.backends.standalone.views import Buffer, View

C_TYPES = {"bool": "uint8_t", "int4": "int8_t", "int48": "int64_t", "fp32": "float"}
C_TYPES |= {f"int{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)}
SCRATCH = Buffer("scratch", "int8", ())
"""This stands for the memory that a kernel has to itself."""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), undefined=jinja2.StrictUndefined, trim_blocks=True
)


@dataclass(frozen=True)
class CVariable:
    name: str
    c_type: str


@dataclass(frozen=True)
class Kernel:
    """Holds the text of a C function. Calls with equal kernels share one."""

    name: str
    pointers: tuple[CVariable, ...]
    """These are its arguments. The last is the result."""
    parameters: tuple[CVariable, ...]
    body: str
    routines: tuple[str, ...]
    """It calls these C functions."""
    takes_rows: bool


@dataclass(frozen=True)
class KernelUse:
    kernel: Kernel
    pointers: tuple[tuple[Buffer, int], ...]
    """Each points into a buffer, at an element."""
    parameters: tuple[int | float, ...]
    learned: frozenset[str]
    """Training or calibration decides the parameters with these names."""

    def with_learned_as_weights(self) -> "KernelUse":
        """Makes the kernel read those from arrays, so that its text stays the same when they change."""
        kernel, pairs = self.kernel, list(zip(self.kernel.parameters, self.parameters, strict=True))
        kept, lines, arrays = [pair for pair in pairs if pair[0].name not in self.learned], [], {}
        for dtype in ("int32", "int64", "fp32"):
            own = [(x.name, value) for x, value in pairs if x.name in self.learned and x.c_type == C_TYPES[dtype]]
            lines += [f"  const {C_TYPES[dtype]} {name} = {dtype}_numbers[{at}];" for at, (name, _) in enumerate(own)]
            if own:
                values = View.constant("numbers", dtype, np.array([value for _, value in own]))
                arrays[CVariable(f"{dtype}_numbers", f"const {C_TYPES[dtype]}")] = values.buffer, 0
        kernel = replace(kernel, pointers=(*arrays, *kernel.pointers), body="\n".join([*lines, kernel.body]))
        kernel = replace(kernel, parameters=tuple(variable for variable, _ in kept))
        return KernelUse(kernel, (*arrays.values(), *self.pointers), tuple(value for _, value in kept), frozenset())


class KernelWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: set[str] = set()
        self._parameters: dict[CVariable, int | float] = {}
        self._pointers: dict[tuple[Buffer, int], CVariable] = {}
        self._routines: list[str] = []
        self._takes_rows = False
        self._learned: set[str] = set()

    def name(self, wanted: str) -> str:
        numbered = (f"{wanted}{number}" for number in itertools.count(2))
        self._names.add(name := next(x for x in itertools.chain([wanted], numbered) if x not in self._names))
        return name

    def parameter(self, wanted: str, value: int | float, dtype: str = "int32") -> str:
        c_type = C_TYPES[dtype] if dtype in ("fp32", "int48", "int64") else "int32_t"
        self._parameters[variable := CVariable(self.name(wanted), c_type)] = value
        return variable.name

    def parameters(self, **values: int) -> None:
        """Adds parameters for a template, which uses them by these very names."""
        for name, value in values.items():
            assert self.parameter(name, value) == name

    def learned(self, wanted: str, value: int | float, dtype: str = "int32") -> str:
        """Adds a parameter that training or calibration decides, and not the model's shapes."""
        self._learned.add(name := self.parameter(wanted, value, dtype))
        return name

    def pointer(self, wanted: str, view: View) -> str:
        if (key := (view.buffer, view.offset)) not in self._pointers:
            self._pointers[key] = CVariable(self.name(wanted), f"const {C_TYPES[view.dtype]}")
        return self._pointers[key].name

    def scratch(self) -> None:
        self._pointers[SCRATCH, 0] = CVariable(self.name("scratch"), C_TYPES[SCRATCH.dtype])

    def result(self, view: View, wanted: str = "result") -> str:
        """Adds a result besides `output`, or an operand that the kernel overwrites."""
        self._pointers[view.buffer, view.offset] = variable = CVariable(self.name(wanted), C_TYPES[view.dtype])
        return variable.name

    def take_rows(self) -> None:
        """Adds the arguments `first` and `end`."""
        self._takes_rows = True

    def routine(self, stem: str, text: str) -> str:
        """Adds a C function, with a name in place of `$name`. Equal functions get equal names."""
        name = f"{stem}_{zlib.crc32(text.encode()):08x}"
        self._routines.append(_indented(text.replace("$name", name), 0))
        return name

    def index(self, stem: str, counters: Sequence[str], strides: Sequence[int]) -> str:
        terms = (
            counter if stride == 1 else f"{counter} * {self.parameter(f'{stem}_stride_{counter}', stride)}"
            for counter, stride in zip(counters, strides, strict=True)
            if stride
        )
        return " + ".join(terms) or "0"

    def finish(self, name: str, destination: View) -> KernelUse:
        pointers = *self._pointers.values(), CVariable("output", C_TYPES[destination.dtype])
        body = _indented("\n".join(self.lines), 1)
        kernel = Kernel(name, pointers, tuple(self._parameters), body, tuple(self._routines), self._takes_rows)
        places = *self._pointers, (destination.buffer, destination.offset)
        return KernelUse(kernel, places, tuple(self._parameters.values()), frozenset(self._learned))


def render(template: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(values, render=render)


def c_number(value: int | float) -> str:
    """Spells an integer, or a float of single precision. Infinity and NaN need math.h."""
    if isinstance(value, int):
        return "INT64_MIN" if value == -(1 << 63) else str(int(value))
    if math.isfinite(value):
        return f"{np.float32(value)!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def _indented(text: str, depth: int) -> str:
    lines = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith(("#", '"')):  # a directive, or assembly
            lines.append(line if line.startswith("#") else "    " + line)
        else:
            lines.append("  " * (depth - line.startswith("}")) + line)
            depth += line.count("{") - line.count("}")
    return "\n".join(lines)
