"""Reads the scales of an operation, from its registers or from ten bytes for each channel."""

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.memory import Array
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose
from qpipe.worker.backends.ethos_u.interpreter.scaling import Rounding, Scale, wrapped

_U55_ROUNDINGS = dict(enumerate((Rounding.DOUBLE, Rounding.TOWARDS_ZERO, Rounding.NATURAL)))
_U85_ROUNDINGS = {
    0: Rounding.DOUBLE,
    1: Rounding.NATURAL,
    2: Rounding.DOUBLE_ASYMMETRIC,
    3: Rounding.SYMMETRIC,
    4: Rounding.TOWARDS_ZERO,
    5: Rounding.DOWN,
}
_RECORD_BYTES = 10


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
