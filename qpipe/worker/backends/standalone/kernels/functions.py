"""Makes C functions of kernels. A parameter that is the same in every call becomes a constant."""

import functools
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qpipe.worker.backends.standalone.kernels.writer import CVariable, Kernel, KernelUse, c_number

_WIDTH = 116


@dataclass(frozen=True)
class CFunction:
    name: str
    kernel: Kernel
    rows: list[tuple[int | float, ...]]
    """These are the distinct values that its parameters have in the calls."""

    @functools.cached_property
    def varying(self) -> list[int]:
        columns = enumerate(zip(*self.rows, strict=True))
        return [at for at, column in columns if len(set(map(c_number, column))) > 1]

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {repr(row): number for number, row in enumerate(self.rows)}

    @property
    def may_fail(self) -> bool:
        return bool(re.search(r"return \d;", self.kernel.body))

    def layer(self, use: KernelUse) -> list[str]:
        """Spells the last argument of a call, if there are parameters that vary."""
        return [f"&{self.name}_layers[{self._numbers[repr(use.parameters)]}]"] if self.varying else []

    def __str__(self) -> str:
        kernel, varying = self.kernel, self.varying
        arguments = [f"{x.c_type}* {x.name}" for x in kernel.pointers]
        arguments += ["int32_t first", "int32_t end"] if kernel.takes_rows else []
        arguments += [f"const struct {self.name}_layer* layer"] if varying else []
        head = wrapped(f"KERNEL {'int' if self.may_fail else 'void'} {self.name}(", arguments, ") {")
        lines = [head, *self._parameters(), kernel.body, *(["  return 0;"] if self.may_fail else []), "}"]
        return "\n".join([*(self._table() if varying else ()), *lines])

    def _parameters(self) -> Iterable[str]:
        by_type: dict[str, list[str]] = {}
        for at, x in enumerate(self.kernel.parameters):
            value = f"layer->{x.name}" if at in self.varying else c_number(self.rows[0][at])
            by_type.setdefault(x.c_type, []).append(f"{x.name} = {value}")
        return (wrapped(f"  const {c_type} ", items, ";") for c_type, items in by_type.items())

    def _table(self) -> Iterable[str]:
        fields = {at: _narrowest(self.kernel.parameters[at], [row[at] for row in self.rows]) for at in self.varying}
        order = sorted(
            fields, key=lambda at: ("int64_t", "float", "int32_t", "int16_t", "int8_t").index(fields[at].c_type)
        )
        yield f"static const struct {self.name}_layer {{"
        for c_type in dict.fromkeys(fields[at].c_type for at in order):
            yield wrapped(f"  {c_type} ", [fields[at].name for at in order if fields[at].c_type == c_type], ";")
        yield f"}} {self.name}_layers[] = {{"
        yield from (wrapped("  {", [c_number(row[at]) for at in order], "},") for row in self.rows)
        yield "};\n"


def functions(uses: Iterable[KernelUse]) -> dict[Kernel, CFunction]:
    rows: dict[Kernel, dict[str, tuple[int | float, ...]]] = {}
    for use in uses:
        rows.setdefault(use.kernel, {})[repr(use.parameters)] = use.parameters  # as text, the two zeros differ
    found, counts = {}, Counter[str]()
    for kernel, distinct in rows.items():
        counts[kernel.name] += 1
        found[kernel] = CFunction(f"{kernel.name}_{counts[kernel.name]}", kernel, list(distinct.values()))
    return found


def helpers(text: str) -> list[str]:
    """Lists the functions of helpers.c that some C calls, directly or not. Each calls only those before it."""
    needed: list[str] = []
    for helper in reversed(Path(__file__).with_name("helpers.c").read_text().strip().split("\n\n")):
        (name,) = re.findall(r"(?:static inline|KERNEL) \w+ (\w+)\(", helper)
        if re.search(rf"\b{name}\(", "".join([text, *needed])):
            needed.insert(0, helper)
    return needed


def wrapped(start: str, items: Sequence[str], end: str) -> str:
    """Joins items with commas, and breaks long lines between them."""
    text = ", ".join(item.replace(" ", "\0") for item in items) + end.replace(" ", "\0")
    indent = " " * (len(start) - len(start.lstrip()) + 4)
    lines = textwrap.wrap(
        text, _WIDTH, initial_indent=start, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def _narrowest(parameter: CVariable, values: list[int | float]) -> CVariable:
    fitting = (
        bits for bits in (8, 16) if parameter.c_type == "int32_t" and all(abs(x) < 1 << bits - 1 for x in values)
    )
    return CVariable(parameter.name, next((f"int{bits}_t" for bits in fitting), parameter.c_type))
