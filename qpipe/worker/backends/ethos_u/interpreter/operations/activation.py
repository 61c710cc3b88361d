"""Turns a scaled result into the output's elements, with the zero point, the bounds, and perhaps a table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap, element_type
from qpipe.worker.backends.ethos_u.interpreter.memory import INTERNAL, Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations.scales import Rounding, shift_right
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose

_U55_FIRST_TABLE = 16
_U55_SLOT_BYTES = 256
_U55_FORCED_TYPES = {2: "u1", 3: "i1", 5: "i2"}
_U85_TABLES = {1: ("u1", "u1"), 4: ("i1", "i1"), 5: ("i1", "i2"), 7: ("i1", "i4"), 8: ("i2", "i2"), 9: ("i2", "i4")}
"""Each table has these types of index and of result."""
_FRACTION_BITS = 7


@dataclass(frozen=True)
class Table:
    index_type: np.dtype[Any]
    result_type: np.dtype[Any]
    entries: FeatureMap

    def __call__(self, machine: Machine, values: Array) -> Array:
        entries = self.entries.read(machine)[:, 0, 0].astype(np.int64)
        limits = np.iinfo(self.index_type)
        index = np.clip(values, limits.min, limits.max) - limits.min
        sample = np.arange(len(entries)).reshape(-1, 1, 1, 1)
        if self.index_type.itemsize == 1:
            return np.asarray(entries[sample, index])
        segment, fraction = np.divmod(index, 1 << _FRACTION_BITS)
        fine = (entries[sample, 2 * segment] << _FRACTION_BITS) + entries[sample, 2 * segment + 1] * fraction
        if self.result_type.itemsize == 4:
            return np.asarray(fine)
        return np.asarray(np.clip(shift_right(fine, _FRACTION_BITS, Rounding.NATURAL), limits.min, limits.max))


def _table(plan: Planning, index_type: Any, result_type: Any, number: int) -> Table:
    """Reads 256 entries for an 8-bit index, or 512 pairs of a base and a slope for a 16-bit one."""
    index_type, result_type = np.dtype(index_type), np.dtype(result_type)
    count, entry = (256, result_type) if index_type.itemsize == 1 else (1024, np.dtype("i2"))
    slot_bytes = count * entry.itemsize if plan.hardware.is_u85 else _U55_SLOT_BYTES
    entries = FeatureMap.contiguous(INTERNAL, plan.hardware.tables_start + number * slot_bytes, count, entry.str)
    return Table(index_type, result_type, plan.reading("table", entries))


@dataclass(frozen=True)
class Activation:
    dtype: np.dtype[Any]
    zero_point: int
    bounds: tuple[int, int] | None
    """Without any, a result keeps its low bits."""
    table: Callable[[Machine, Array], Array] | None

    def __call__(self, machine: Machine, values: Array) -> Array:
        if self.zero_point:
            values = values + self.zero_point
        if self.bounds:
            values = np.minimum(np.maximum(values, self.bounds[0]), self.bounds[1])
        if self.table:
            values = self.table(machine, values)
        return values.astype(self.dtype)


def activation(plan: Planning) -> Activation:
    dtype = element_type(plan.registers, "OFM")
    bounds, table = _u85(plan, dtype) if plan.hardware.is_u85 else _u55(plan, dtype)
    return Activation(dtype, plan.registers.number("OFM_ZERO_POINT", dtype.kind == "i"), bounds, table)


def _bounds(plan: Planning, dtype: np.dtype[Any]) -> tuple[int, int]:
    low, high = (plan.registers.number(f"ACTIVATION_{end}", dtype.kind == "i") for end in ("MIN", "MAX"))
    return max(low, np.iinfo(dtype).min), min(high, np.iinfo(dtype).max)


def _u55(plan: Planning, dtype: np.dtype[Any]) -> tuple[tuple[int, int], Table | None]:
    register = plan.registers["ACTIVATION"]
    clipped_as = np.dtype(choose({0: dtype.str} | _U55_FORCED_TYPES, register.bits(12, 3), "the clipping range"))
    tables: dict[int, int | None] = {0: None, **{_U55_FIRST_TABLE + number: number for number in range(8)}}
    number = choose(tables, register.bits(0, 5), "the activation function")
    if clipped_as.itemsize > 2:  # the bounds have 16 bits, so they do not apply
        bounds = np.iinfo(clipped_as).min, np.iinfo(clipped_as).max
    else:
        bounds = _bounds(plan, clipped_as)
    return bounds, None if number is None else _table(plan, clipped_as, dtype, number)


def _u85(plan: Planning, dtype: np.dtype[Any]) -> tuple[tuple[int, int] | None, Table | None]:
    register, table = plan.registers["ACTIVATION"], None
    if function := register.bits(0, 5):
        table = _table(plan, *choose(_U85_TABLES, function, "the activation function"), register.bits(5, 3))
    return None if register.bits(12) else _bounds(plan, table.index_type if table else dtype), table
