"""Puts an operation of the compute units together: inputs, accumulators, scale, activation and destination."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.blocks import Blocks, Destination
from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap
from qpipe.worker.backends.ethos_u.interpreter.hardware import TABLE_BYTES
from qpipe.worker.backends.ethos_u.interpreter.memory import INTERNAL, Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import (
    Computation,
    Operation,
    convolution,
    elementwise,
    operands,
    pooling,
    resize,
    scales,
)
from qpipe.worker.backends.ethos_u.interpreter.operations.activation import activation
from qpipe.worker.backends.ethos_u.interpreter.operations.scales import Scale, wrapped
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose

_TRANSPOSES = {0: "HWC", 1: "WHC", 2: "HCW", 3: "WCH", 6: "CHW", 7: "CWH"}


def mode_of(plan: Planning, command: Command) -> str | None:
    if command.name == "NPU_OP_POOL":
        modes = pooling.U85_MODES if plan.hardware.is_u85 else pooling.U55_MODES
    elif command.name == "NPU_OP_ELEMENTWISE":
        modes = elementwise.U85_MODES if plan.hardware.is_u85 else elementwise.U55_MODES
    elif command.name == "NPU_OP_RESIZE":
        modes = resize.MODES
    elif command.name == "NPU_OP_CONV" and plan.hardware.is_u85 and command.parameter == 1:
        return "MATMUL"
    else:
        return choose({0: None}, command.parameter, "the mode")
    return choose(modes, command.parameter, "the mode")


def kernel_operation(plan: Planning, command: Command) -> Operation:
    mode = mode_of(plan, command)
    if mode and command.name == "NPU_OP_ELEMENTWISE":
        compute, scale = elementwise.elementwise(plan, mode), Scale()
    elif mode and command.name == "NPU_OP_RESIZE":
        compute, scale = resize.resize(plan, mode), scales.whole_output(plan)
    else:
        compute = _accumulated(plan, _contribution(plan, command, mode))
        if plan.hardware.is_u85 and plan.registers["ACC_FORMAT"].bits(6):
            return _operation(plan, command, mode, _kept(compute), None)
        ignores_scale = not plan.hardware.is_u85 and mode and pooling.divides_by_itself(plan, mode)
        scale = Scale() if ignores_scale else scales.of_accumulators(plan)
    activate, (store, destination) = activation(plan), _destination(plan)
    loses_tables = not (plan.hardware.keeps_tables or activate.table)
    tables = slice(plan.hardware.tables_start, None)
    spoils = FeatureMap.contiguous(INTERNAL, tables.start, TABLE_BYTES) if loses_tables else None

    def run(machine: Machine) -> Array:
        result = activate(machine, scale(compute(machine)))
        store(machine, result)
        machine.condition = bool(result[0, -1, -1, -1])
        if loses_tables:
            machine.memory[INTERNAL][:, tables] = 0xA5  # for whatever the accumulators leave there
        return result

    return replace(_operation(plan, command, mode, run, destination), is_chained=not destination, spoils=spoils)


def _operation(
    plan: Planning,
    command: Command,
    mode: str | None,
    run: Callable[[Machine], Array | None],
    destination: Destination | None,
) -> Operation:
    fixed = tuple(plan.fixed)

    def checked(machine: Machine) -> Array | None:
        for weights in fixed:
            weights.require_unchanged(machine)
        return run(machine)

    height, width, depth = (plan.registers.size(f"OFM_BLK_{axis}") for axis in ("HEIGHT", "WIDTH", "DEPTH"))
    blocks = Blocks(plan.output_shape, (height, width, depth), plan.registers["BLOCKDEP"].parameter)
    encoded = tuple(x.data for x in fixed)
    return Operation(command, mode, checked, tuple(plan.reads), destination, blocks, encoded=encoded)


def _contribution(plan: Planning, command: Command, mode: str | None) -> Computation:
    if mode == "MATMUL":
        return convolution.matrix_product(plan)
    if mode:
        return pooling.pool(plan, mode)
    return convolution.convolution(plan, depthwise=command.name == "NPU_OP_DEPTHWISE")


def _accumulated(plan: Planning, contribution: Computation) -> Computation:
    """The U85 can add to what the last operation left, or to IFM2, which is how it takes a large kernel in parts."""
    bits, shape = scales.accumulator_bits(plan), plan.output_shape
    origin = plan.registers["ACC_FORMAT"].bits(4, 2) if plan.hardware.is_u85 else 0
    source = choose({0: "zero", 1: "kept", 2: "IFM2"}, origin, "the accumulator input")
    if source == "zero":
        return lambda machine: wrapped(contribution(machine), bits)

    def kept(machine: Machine) -> Array:
        if machine.accumulators is None or machine.accumulators.shape[1:] != shape:
            raise StreamError(f"goes on from accumulators of {list(shape)}, which no operation has left")
        return machine.accumulators

    start = kept if source == "kept" else operands.tensor(plan, "IFM2", shape)
    return lambda machine: wrapped(start(machine) + contribution(machine), bits)


def _kept(compute: Computation) -> Callable[[Machine], None]:
    def run(machine: Machine) -> None:
        machine.accumulators = compute(machine)

    return run


def _destination(plan: Planning) -> tuple[Callable[[Machine, Array], None], Destination | None]:
    precision, kind = plan.registers["OFM_PRECISION"], operands.storage(plan, "OFM")
    if kind == "none":
        raise StreamError("has an output with no storage")
    if kind == "chained":
        buffer = plan.registers["OFM_REGION"].bits(0, 3)
        return lambda machine, result: machine.chain.update({buffer: result}), None
    order = choose(_TRANSPOSES, precision.bits(11, 3), "the transposition") if plan.hardware.is_u85 else "HWC"
    axes = ["NHWC".index(axis) for axis in order]
    reversed_axis = precision.bits(9, 2) if plan.hardware.is_u85 else 0
    height, width, depth = (plan.output_shape[axis - 1] for axis in axes)
    place = FeatureMap.from_registers(plan.registers, "OFM", (height, width, depth)).claimed(plan.regions, writes=True)

    def store(machine: Machine, result: Array) -> None:
        place.write(machine, (np.flip(result, reversed_axis) if reversed_axis else result).transpose(0, *axes))

    return store, Destination(place, tuple(axis - 1 for axis in axes), reversed_axis - 1 if reversed_axis else None)
