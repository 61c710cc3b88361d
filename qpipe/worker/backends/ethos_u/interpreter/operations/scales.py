"""Reads an operation's scales, from its registers or from ten bytes for each channel, and multiplies by them."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.memory import Array
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose


class Rounding(Enum):
    """The values are the U85's codes."""

    DOUBLE = 0
    """It rounds as TFLite does: naturally at bit 31, and symmetrically at the end."""
    NATURAL = 1
    """It rounds to the nearest, with halves upwards."""
    DOUBLE_ASYMMETRIC = 2
    """It rounds twice, naturally both times."""
    SYMMETRIC = 3
    """It rounds to the nearest, with halves away from zero."""
    TOWARDS_ZERO = 4
    DOWN = 5


_U55_ROUNDINGS = dict(enumerate((Rounding.DOUBLE, Rounding.TOWARDS_ZERO, Rounding.NATURAL)))
_U85_ROUNDINGS = {rounding.value: rounding for rounding in Rounding}
_RECORD_BYTES = 10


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


def u55_rounding(precision: Command) -> Rounding:
    return choose(_U55_ROUNDINGS, precision.bits(14, 2), "the rounding")


def output_rounding(plan: Planning) -> Rounding:
    if plan.hardware.is_u85:
        return choose(_U85_ROUNDINGS, plan.registers["OFM_SCALE"].bits(13, 3), "the rounding")
    return u55_rounding(plan.registers["OFM_PRECISION"])


def _u85_scale(register: Command, rounding: Rounding) -> Scale:
    return Scale(register.payload & 0x7FFFFFFF, register.bits(0, 6), rounding, None, max(31 - register.bits(6, 5), 1))


def u85_input(plan: Planning, name: str) -> Scale:
    register = plan.registers[f"{name}_SCALE"]
    return _u85_scale(register, _U85_ROUNDINGS[register.bits(13)])


def whole_output(plan: Planning) -> Scale:
    register, rounding = plan.registers["OFM_SCALE"], output_rounding(plan)
    if plan.hardware.is_u85:
        return _u85_scale(register, rounding)
    return Scale(register.payload, register.bits(0, 6), rounding)


def accumulator_bits(plan: Planning) -> int:
    formats = {0: 32, 1: 48 if plan.hardware.is_u85 else 40}
    return choose(formats, plan.registers["ACC_FORMAT"].bits(0, 2), "the accumulator format")


def of_accumulators(plan: Planning) -> Scale:
    if plan.registers["OFM_PRECISION"].bits(8):
        return whole_output(plan)
    records = _records(plan)
    if not plan.hardware.is_u85:
        bias_end, multiplier_end = 5, 9
    else:
        bias_end, multiplier_end = 4 if accumulator_bits(plan) == 32 else 6, 8
    return Scale(
        multiplier=_little_endian(records[:, bias_end:multiplier_end]),
        shift=records[:, multiplier_end] & 63,
        rounding=output_rounding(plan),
        bias=wrapped(_little_endian(records[:, :bias_end]), 8 * bias_end),
    )


def _records(plan: Planning) -> Array:
    """Reads each channel's record. The two cores of a U65 each have those of their own channels."""
    records = np.empty((plan.output_shape[2], _RECORD_BYTES), np.int64)
    for core in range(min(plan.cores, len(records))):
        share, data = records[core :: plan.cores], plan.fixed_bytes("SCALE", core)
        if len(data) < share.size:
            raise StreamError(f"has {len(data)} bytes of scales for {len(share)} channels")
        share[...] = np.frombuffer(data, np.uint8, share.size).reshape(share.shape)
    return records


def _little_endian(columns: Array) -> Array:
    numbers: Array = (columns << 8 * np.arange(columns.shape[1])).sum(1)
    return numbers
