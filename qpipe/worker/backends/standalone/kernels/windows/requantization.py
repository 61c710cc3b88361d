"""Turns sums into codes with 32-bit arithmetic, and proves that this gives the bits of TOSA's 64-bit RESCALE.

TOSA computes `(sum * multiplier + 2 ** (shift - 1)) >> shift`. If the shift is more than 32, the low word of the
product cannot change that. So the kernels take the high word, and shift it by the rest with rounding.

To round twice, TOSA first moves the product away from zero by `2 ** 30`. The kernels then double the sum and round the
high word, from which they subtract 1 if the sum is negative.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qpipe.worker.backends.tosa.graph import Array

_LIMIT = 1 << 31


@dataclass(frozen=True)
class Requantization:
    """The arrays have a number for each channel."""

    bias: Array
    """This includes the input's zero point."""
    least: Array
    most: Array
    """No input takes a sum, or a part of one, beyond these two. They include the bias."""
    multipliers: Array
    shifts: Array
    zero: int
    low: int
    high: int
    rounds_twice: bool = False

    @property
    def keeps_sums(self) -> bool:
        """Tells whether the result is the sums themselves. A kernel then only shifts out any bits that they gained."""
        return self.high >= _LIMIT - 1

    def codes(self, sums: Array) -> Array:
        """Computes what TOSA specifies, with integers that cannot overflow."""
        wide, shifts = sums.astype(object) * self.multipliers.astype(object), self.shifts.astype(object)
        if self.rounds_twice:
            wide += np.where(self.shifts > 31, np.where(sums < 0, -1, 1) << 30, 0).astype(object)
        return np.array(np.clip(((wide >> shifts - 1) + 1 >> 1) + self.zero, self.low, self.high), np.int64)

    def settled(self) -> tuple[Self, Array]:
        """Gives small numbers to the channels that have one result for every input, and marks those.

        Their weights have to be taken as zeros. A dead channel's own numbers are often beyond what a kernel takes.
        """
        if self.keeps_sums:
            return self, np.zeros(len(self.bias), bool)
        codes = self.codes(self.least)
        is_constant = codes == self.codes(self.most)
        sums = dict.fromkeys(("bias", "least", "most"), (codes - self.zero) * 8)
        plain = sums | {"multipliers": 1 << 30, "shifts": 33}
        changes = {name: np.where(is_constant, value, getattr(self, name)) for name, value in plain.items()}
        return replace(self, **changes), is_constant  # type: ignore[arg-type]

    def of(self, channels: Array) -> Self:
        """Picks channels, into the shape of their numbers."""
        names = "bias", "least", "most", "multipliers", "shifts"
        return replace(self, **{name: getattr(self, name)[channels] for name in names})

    def gained(self, bits: Array | int) -> Self:
        """Describes sums that are so many bits further left."""
        sums = {
            name: np.clip(getattr(self, name), -2 * _LIMIT, 2 * _LIMIT) << bits for name in ("bias", "least", "most")
        }
        return replace(self, shifts=self.shifts + bits, **sums)

    @property
    def lift(self) -> int:
        """A kernel first shifts its sums left by so many bits, to bring every shift above 32."""
        return 0 if self.keeps_sums else max(33 - int(self.shifts.min()), int(self.rounds_twice))

    @property
    def high_shifts(self) -> Array:
        """The high word of each product is shifted right by this."""
        return self.shifts + self.lift - 32

    @property
    def fits(self) -> bool:
        """Tells whether the sums, and all that a kernel computes from them, fit in 32 bits."""
        if self.keeps_sums:
            return fits(self.least) and fits(self.most)
        if self.lift > (1 if self.rounds_twice else 30) or self.high_shifts.max() > 31:
            return False
        lifted = self.gained(self.lift)
        ends, rounding = np.stack([lifted.least, lifted.most]), (2 * self.zero + 1) << (self.high_shifts - 1)
        high = (ends * self.multipliers >> 32) + rounding
        return fits(ends) and fits(high - self.rounds_twice) and fits(high + self.rounds_twice)


def fits(values: Array) -> bool:
    return bool(values.min() >= -_LIMIT and values.max() < _LIMIT)
