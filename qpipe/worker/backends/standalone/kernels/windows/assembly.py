"""Puts assembly into C, and estimates its cycles without running it."""

import re
from collections.abc import Iterator, Mapping

from qpipe.worker.backends.standalone.device import cycles
from qpipe.worker.backends.standalone.device.cycles import CycleCosts
from qpipe.worker.backends.standalone.device.thumb import Decoded, InstructionClass

_C = InstructionClass
_CLASSES = {
    r"pop": _C.RETURN,
    r"push|vpush|vpop|ldm|stm|ldrd|strd": _C.MULTIPLE,
    r"ldr.*": _C.LOAD,
    r"str.*": _C.STORE,
    r"sm.*|ml[as]": _C.MULTIPLY_ADD,
    r"b|bne": _C.BRANCH,
    r"le": _C.LOOP_END,
    r"v(ldr|str).*": _C.VECTOR_MEMORY,
    r"v.*": _C.VECTOR,
}


def _lines(assembly: str) -> Iterator[tuple[str, str]]:
    """Yields the code and the comment of each line."""
    for line in filter(None, map(str.strip, assembly.splitlines())):
        code, _, comment = line.partition("@")
        yield code.strip(), comment.strip()


def quoted(assembly: str) -> str:
    """Gives the lines as the strings of one `asm` statement."""
    strings = ((f'"{"" if code.endswith(":") else "  "}{code}\\n"', comment) for code, comment in _lines(assembly))
    return "\n".join(f"{x:44} /* {comment} */" if comment else x for x, comment in strings)


def estimate(assembly: str, trips: Mapping[str, float], costs: CycleCosts) -> float:
    """Sums the cycles of one call. `trips` says how often the loop at each label repeats, once it is entered."""
    total, repeats, before = 0.0, [1.0], None
    for code, _ in _lines(assembly):
        if code.endswith(":"):
            repeats += [repeats[-1] * trips[code[:-1]]] if code[:-1] in trips else []
            continue
        mnemonic = code.split()[0]
        kind = next((kind for pattern, kind in _CLASSES.items() if re.fullmatch(pattern, mnemonic)), _C.SIMPLE)
        total, before = total + repeats[-1] * cycles.cost(Decoded(4, kind, _words(code)), before, costs), kind
        if re.search(r" \db$", code):
            repeats.pop()
    return total


def _words(code: str) -> int:
    if not (listed := re.search(r"\{(.*)\}", code)):
        return 2
    ranges = ([int(number) for number in re.findall(r"\d+", item)] or [0] for item in listed[1].split(","))
    return sum(ends[-1] - ends[0] + 1 for ends in ranges) * (2 if "d" in listed[1] else 1)
