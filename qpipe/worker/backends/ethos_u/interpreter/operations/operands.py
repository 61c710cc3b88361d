"""Reads an operation's inputs, as 64-bit integers without their zero points."""

from typing import Any

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.blocks import Reach, pointwise
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap, Shape, element_type
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import Computation
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose


def storage(plan: Planning, name: str) -> str:
    code = plan.registers[f"{name}_PRECISION"].bits(14, 2) if plan.hardware.is_u85 else 0
    return choose({0: "tiles", 2: "chained", 3: "none"}, code, f"{name} storage")


def _zero_point(plan: Planning, name: str) -> int:
    dtype = element_type(plan.registers, name)
    if dtype.itemsize > 2:  # wide inputs have none
        return 0
    return plan.registers.number(f"{name}_ZERO_POINT", dtype.kind == "i")


def tensor(plan: Planning, name: str, shape: Shape, reach: Reach | None = None, dtype: Any = np.int64) -> Computation:
    """`name` is IFM or IFM2. Without a `reach`, each result needs the one element in its own place."""
    zero_point, kind = _zero_point(plan, name), storage(plan, name)
    if kind == "none":
        raise StreamError(f"reads its {name}, which has no storage")
    if kind == "chained":
        read = _chained(plan.registers[f"{name}_REGION"].bits(0, 3), shape)
    else:
        read = plan.reading(
            name, FeatureMap.from_registers(plan.registers, name, shape), reach or pointwise(shape)
        ).read
    return lambda machine: np.subtract(read(machine), zero_point, dtype=dtype)


def scalar(plan: Planning, name: str, bits: int) -> Computation:
    value = np.full((1, 1, 1, 1), bits).astype(element_type(plan.registers, name)).astype(np.int64)
    value -= _zero_point(plan, name)
    return lambda _: value


def _chained(buffer: int, shape: Shape) -> Computation:
    def read(machine: Machine) -> Array:
        if buffer not in machine.chain or machine.chain[buffer].shape[1:] != shape:
            raise StreamError(f"reads {list(shape)} from chaining buffer {buffer}, which holds no such tensor")
        return machine.chain[buffer]

    return read
