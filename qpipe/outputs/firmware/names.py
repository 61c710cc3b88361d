"""What generated files, functions and macros are called. No two get one name, and none gets a library's."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from qpipe.facts import FORWARD
from qpipe.facts.signature import ProgramSignature
from qpipe.outputs.firmware import literals
from qpipe.spec.sections import Spec

_BEHIND_STDINT = ("stdint", "stdint-gcc", "features", "features-time64", "stdc-predef", "picolibc", "newlib")
"""What the header itself needs, and so cannot be called."""
_HAS_AN_INIT = re.compile(r"ethosu|et_pal|sem|mtx|cnd|pthread_(attr|spin|(barrier|cond|mutex|rwlock)(attr)?)")
"""With `_init`, these are functions of the NPU's driver, of ExecuTorch and of the C library."""
_VERBS = ("set", "get", "quantize", "dequantize")


@dataclass(frozen=True)
class Scope:
    """How the names of one method begin."""

    symbol: str
    """For functions and types."""
    prefix: str
    """For macros."""


def symbol(spec: Spec) -> str:
    plain = literals.identifier(spec.name)
    return f"{plain}_model" if "c-api" in spec.outputs and _HAS_AN_INIT.fullmatch(plain) else plain


def stem(spec: Spec) -> str:
    """It is also in an #include, so only a plain name is kept as it is."""
    return spec.name if re.fullmatch(r"[A-Za-z0-9][\w.+-]*", spec.name, re.ASCII) else literals.identifier(spec.name)


def header(spec: Spec) -> str:
    taken = (*_BEHIND_STDINT, *(["model_pte"] if "model-pte-header" in spec.outputs else []))
    return f"{stem(spec)}_model.h" if stem(spec).lower() in taken else f"{stem(spec)}.h"


def in_macros(name: str, siblings: Collection[str]) -> str:
    """In capitals, unless its case is all that tells it from another."""
    return name if any(other != name and other.upper() == name.upper() for other in siblings) else name.upper()


def scopes(program: str, signature: ProgramSignature) -> dict[str, Scope]:
    """By method. Beside `a`, a method `a_set` would have a's `a_set_input_0`, so it becomes `a_set_method`."""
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
    """Of its macros, one for each group that begins alike."""
    yield from (f"{scope.symbol}_run", f"{scope.prefix}_INPUT_COUNT")
    sizes = {axis.name for port in method.inputs for axis in port.varies}
    for size in sizes:
        yield from (f"{scope.symbol}_set_size_{size}", f"{scope.prefix}_SIZE_{in_macros(size, sizes)}_MIN")
    sides = {"input": (method.inputs, "set_", "quantize_"), "output": (method.outputs, "get_", "dequantize_")}
    for side, (ports, *verbs) in sides.items():
        for index in range(len(ports)):
            yield from (f"{scope.symbol}_{verb}{side}_{index}" for verb in verbs)
            yield from (f"{scope.symbol}_{side}_{index}{end}" for end in ("", "_t", "_size", "_start"))
