"""Plans a real FFT, and writes the C of its passes.

A real signal of size n is taken for n / 2 complex values, which are transformed in place by decimation in frequency.
That leaves the bins in digit-reversed order, and the kernel finds them through a table.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe.worker.backends.standalone.kernels.writer import c_number
from qpipe.worker.backends.tosa.graph import Array

LARGEST_RADIX = 7


def radices(size: int) -> list[int]:
    """Gives the radix of each pass, or none if the kernel cannot take the size. The last pass needs no twiddles."""
    found, rest = list[int](), size // 2
    for radix in (7, 5, 3, 4, 2):
        while rest > 1 and rest % radix == 0:
            found, rest = [*found, radix], rest // radix
    return sorted(found, key=lambda radix: radix % 2 == 0) if rest == 1 and size % 2 == 0 else []


def spans(plan: Sequence[int]) -> list[int]:
    """Gives the distance between the inputs of a butterfly in each pass."""
    return [math.prod(plan[at + 1 :]) for at in range(len(plan))]


def twiddles(plan: Sequence[int]) -> Array:
    """Lists the factors in the order of their use: those of the passes, and then those that unpack the real signal."""
    half = math.prod(plan)
    turns = [
        np.outer(np.arange(span), np.arange(1, radix)).ravel() / (radix * span)
        for radix, span in zip(plan[:-1], spans(plan), strict=False)
    ]
    turns.append(np.arange(half // 2 + 1) / (2 * half))
    return np.asarray(np.exp(-2j * np.pi * np.concatenate(turns))).view(np.float64)


def places(plan: Sequence[int]) -> Array:
    """Tells where each bin lies. The upper half get odd places, so that the last bin fits beside the first."""
    half = math.prod(plan)
    bins = np.arange(half + 1)
    digits = np.unravel_index(bins % half, plan, order="F")
    return np.asarray(2 * np.ravel_multi_index(digits, plan) + (bins > half // 2))


def growth(radix: int) -> int:
    """A pass can make a value so many bits longer."""
    return (radix - 1).bit_length()


@dataclass(frozen=True)
class Arithmetic:
    """Spells float arithmetic, or that of 32-bit integers whose factors have 31 bits of fraction."""

    is_float: bool

    @property
    def c_type(self) -> str:
        return "float" if self.is_float else "int32_t"

    def factors(self, values: Array) -> Array:
        return values if self.is_float else np.minimum(np.rint(values * 2.0**31), 2**31 - 1)

    def times(self, value: str, factor: str | float) -> str:
        if not isinstance(factor, str):
            factor = c_number(factor if self.is_float else int(self.factors(np.array(factor))))
        return f"{value} * {factor}" if self.is_float else f"times({value}, {factor})"

    def load(self, value: str, headroom: int) -> str:
        return value if self.is_float else f"{value} >> {headroom}"


def one_pass(radix: int, arithmetic: Arithmetic, *, is_last: bool) -> str:
    """Writes a function that makes one pass over `size` numbers, which are half as many complex values."""
    number, others = arithmetic.c_type, range(1, radix)

    def place(at: int, part: str) -> str:
        return f"z[{2 * at + (part == 'i')}]" if is_last else f"z[{at} * step + {int(part == 'i')}]"

    def pair(name: str, real: str, imag: str) -> str:
        return f"const {number} {name}r = {real}, {name}i = {imag};"

    body = [pair(f"x{at}", *(arithmetic.load(place(at, x), growth(radix)) for x in "ri")) for at in range(radix)]
    body += (pair(*line) for line in _butterfly(radix, arithmetic))
    for at in range(radix):
        real, imag, times = f"y{at}r", f"y{at}i", arithmetic.times
        if at and not is_last:
            real, imag = (
                f"{times(real, f'w{at}r')} - {times(imag, f'w{at}i')}",
                f"{times(real, f'w{at}i')} + {times(imag, f'w{at}r')}",
            )
        body += f"{place(at, 'r')} = {real};", f"{place(at, 'i')} = {imag};"
    if is_last:
        lines = [f"static void $name({number}* data, int32_t size) {{"]
        lines += f"for ({number}* z = data; z != data + size; z += {2 * radix}) {{", *body, "}"
    else:
        lines = [f"static void $name({number}* data, int32_t size, int32_t step, const {number}* twiddles) {{"]
        lines += [f"for (int32_t first = 0; first < step; first += 2, twiddles += {2 * len(others)}) {{"]
        lines += (pair(f"w{at}", f"twiddles[{2 * at - 2}]", f"twiddles[{2 * at - 1}]") for at in others)
        lines += f"for (int32_t at = first; at < size; at += {radix} * step) {{", f"{number}* const z = data + at;"
        lines += *body, "}", "}"
    return "\n".join([*lines, "}"])


def _butterfly(radix: int, arithmetic: Arithmetic) -> Iterator[tuple[str, str, str]]:
    """Yields the name and the two parts of each value on the way from the inputs x to their DFT y."""

    def plus_and_minus(total: str, difference: str, left: str, right: str) -> Iterator[tuple[str, str, str]]:
        yield total, f"{left}r + {right}r", f"{left}i + {right}i"
        yield difference, f"{left}r - {right}r", f"{left}i - {right}i"

    def turned(at: int, left: str, right: str) -> Iterator[tuple[str, str, str]]:
        """Makes the outputs `left - i right` and `left + i right`."""
        yield f"y{at}", f"{left}r + {right}i", f"{left}i - {right}r"
        yield f"y{radix - at}", f"{left}r - {right}i", f"{left}i + {right}r"

    if radix == 2:
        yield from plus_and_minus("y0", "y1", "x0", "x1")
        return
    if radix == 4:
        yield from (*plus_and_minus("s0", "d0", "x0", "x2"), *plus_and_minus("s1", "d1", "x1", "x3"))
        yield from (*plus_and_minus("y0", "y2", "s0", "s1"), *turned(1, "d0", "d1"))
        return
    pairs = range(1, radix // 2 + 1)
    for at in pairs:
        yield from plus_and_minus(f"s{at}", f"d{at}", f"x{at}", f"x{radix - at}")
    real, imag = (" + ".join([f"x0{part}", *(f"s{at}{part}" for at in pairs)]) for part in "ri")
    yield "y0", real, imag
    for output in pairs:
        angles = {at: 2 * math.pi * at * output / radix for at in pairs}
        for name, terms, wave in (("even", "s", math.cos), ("odd", "d", math.sin)):
            real, imag = (
                " + ".join(
                    [f"x0{part}"] * (name == "even")
                    + [arithmetic.times(f"{terms}{at}{part}", wave(x)) for at, x in angles.items()]
                )
                for part in "ri"
            )
            yield f"{name}{output}", real, imag
        yield from turned(output, f"even{output}", f"odd{output}")
