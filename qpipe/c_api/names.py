"""Names generated files, functions and macros, so that none clashes with another or with a library's."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

from qpipe.c_api import literals
from qpipe.facts import FORWARD, Facts
from qpipe.facts.signature import ProgramSignature
from qpipe.spec.sections import Spec

_BEHIND_STDINT = ("stdint", "stdint-gcc", "features", "features-time64", "stdc-predef", "picolibc", "newlib")
"""The generated header includes these, so it cannot have one of their names."""
_HAS_AN_INIT = re.compile(r"ethosu|et_pal|sem|mtx|cnd|pthread_(attr|spin|(barrier|cond|mutex|rwlock)(attr)?)")
"""With `_init`, these are functions of the NPU's driver, of ExecuTorch and of the C library."""
_VERBS = ("set", "get", "quantize", "dequantize")


@dataclass(frozen=True)
class Scope:
    """Holds how the names of one method begin: `symbol` for functions and types, and `prefix` for macros."""

    symbol: str
    prefix: str


class Naming(Facts):
    """Holds the names of one program: `symbol` begins its functions, and `stem` its files."""

    symbol: str
    stem: str
    header: str

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls(symbol=_symbol(spec), stem=stem(spec.name), header=_header(spec))


def _symbol(spec: Spec) -> str:
    plain = literals.identifier(spec.name)
    return f"{plain}_model" if spec.has_c_api and _HAS_AN_INIT.fullmatch(plain) else plain


def stem(name: str) -> str:
    """Returns the stem of the files' names. It appears in an #include, so only a plain name is kept as it is."""
    return name if re.fullmatch(r"[A-Za-z0-9][\w.+-]*", name, re.ASCII) else literals.identifier(name)


def _header(spec: Spec) -> str:
    taken = (*_BEHIND_STDINT, *(["model_pte"] if "model-pte-header" in spec.outputs else []))
    return f"{stem(spec.name)}_model.h" if stem(spec.name).lower() in taken else f"{stem(spec.name)}.h"


def in_macros(name: str, siblings: Collection[str]) -> str:
    """Returns a name in capitals, unless only its case tells it from a sibling."""
    return name if any(other != name and other.upper() == name.upper() for other in siblings) else name.upper()


def scopes(program: str, signature: ProgramSignature) -> dict[str, Scope]:
    """Gives each method a scope. Beside `a`, `a_set` would clash on `a_set_input_0`, so it becomes `a_set_method`."""
    found = {FORWARD: Scope(program, program.upper())}
    taken = set(_identifiers(found[FORWARD], signature.only(FORWARD)))
    further = [name for name in signature.methods if name != FORWARD]
    for name in sorted(further, key=len):
        for count in itertools.count(name.lower() in _VERBS):
            prefix = f"{program.upper()}_{in_macros(name, further)}{'_METHOD' * count}"
            found[name] = Scope(f"{program}_{name}{'_method' * count}", prefix)
            if taken.isdisjoint(own := set(_identifiers(found[name], signature.only(name)))):
                break
        taken |= own
    return found


def _identifiers(scope: Scope, method: ProgramSignature) -> Iterator[str]:
    """Yields a method's C names, with only one macro for each group that shares a prefix."""
    yield from (f"{scope.symbol}_run", f"{scope.prefix}_INPUT_COUNT")
    sizes = {axis.name for port in method.inputs for axis in port.varies}
    for size in sizes:
        yield from (f"{scope.symbol}_set_size_{size}", f"{scope.prefix}_SIZE_{in_macros(size, sizes)}_MIN")
    sides = {"input": (method.inputs, "set_", "quantize_"), "output": (method.outputs, "get_", "dequantize_")}
    for side, (ports, *verbs) in sides.items():
        for index in range(len(ports)):
            yield from (f"{scope.symbol}_{verb}{side}_{index}" for verb in verbs)
            yield from (f"{scope.symbol}_{side}_{index}{end}" for end in ("", "_t", "_size", "_start"))
