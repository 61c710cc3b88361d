"""Multiplies by a fraction, in each of the NPU's ways of rounding."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.memory import Array


class Rounding(Enum):
    NATURAL = auto()
    """It rounds to the nearest, with halves upwards."""
    SYMMETRIC = auto()
    """It rounds to the nearest, with halves away from zero."""
    DOUBLE = auto()
    """It rounds as TFLite does: naturally at bit 31, and symmetrically at the end."""
    DOUBLE_ASYMMETRIC = auto()
    """It rounds twice, naturally both times."""
    TOWARDS_ZERO = auto()
    DOWN = auto()


def shift_right(values: Array, shift: Array | int, rounding: Rounding, first_at: int = 31) -> Array:
    """`first_at` is the bit at which a double rounding does its first."""
    dropped: Array = np.asarray(np.iinfo(np.int64).max >> 63 - np.asarray(shift))
    half = dropped - (dropped >> 1)
    nudge: Array | int = half
    if rounding is Rounding.DOWN:
        nudge = 0
    elif rounding is Rounding.TOWARDS_ZERO:
        nudge = np.where(values < 0, dropped, 0)
    elif rounding is Rounding.SYMMETRIC:
        nudge = np.where(values < 0, np.maximum(half - 1, 0), half)
    elif rounding is not Rounding.NATURAL and np.any(np.greater(shift, first_at)):
        early = np.where(np.greater(shift, first_at), 1 << first_at - 1, 0)
        nudge = half + early
        if rounding is Rounding.DOUBLE:  # as a mask, the sign is several times quicker than `where`
            nudge = nudge - (values >> 63 & 2 * early)
    result: Array = values + nudge >> shift
    return result


@dataclass(frozen=True)
class Scale:
    """A scale computes `(x + bias) * multiplier >> shift`, for the whole tensor or for each channel."""

    multiplier: Array | int = 1
    shift: Array | int = 0
    rounding: Rounding = Rounding.NATURAL
    bias: Array | None = None
    first_rounding_at: int = 31

    def __call__(self, values: Array) -> Array:
        if self.bias is not None:
            values = values + self.bias
        if isinstance(self.multiplier, int) and self.multiplier == 1:
            return shift_right(values, self.shift, self.rounding, self.first_rounding_at) if self.shift else values
        return shift_right(_product(values, self.multiplier), self.shift, self.rounding, self.first_rounding_at)


def _product(values: Array, multiplier: Array | int) -> Array:
    largest = max(int(values.max()), -int(values.min()))
    if largest * int(np.max(multiplier)) >= 1 << 63:
        raise StreamError(f"scales {largest:,} to a product of more than 64 bits")
    return values * multiplier


def wrapped(values: Array, bits: int) -> Array:
    """Wraps values as a signed register of that width would."""
    return values << 64 - bits >> 64 - bits
