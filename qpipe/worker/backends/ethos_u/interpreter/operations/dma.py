"""Plans copies, in up to three dimensions, and the U85's gather and scatter."""

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.blocks import Destination
from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap, Shape
from qpipe.worker.backends.ethos_u.interpreter.memory import CONSTANTS, INTERNAL, Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import Operation
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import Registers, choose


def transfer(plan: Planning, command: Command) -> Operation:
    registers = plan.registers
    dimensions = max(_dimensions(registers, side) for side in ("SRC", "DST"))
    planes = registers["DMA0_SIZE1"].parameter if dimensions > 2 else 1
    rows = registers["DMA0_SIZE0"].parameter if dimensions > 1 else 1
    shape = planes, rows, registers.address("DMA0_LEN")
    source = plan.reading("source", _side(plan, "SRC", shape))
    destination = _side(plan, "DST", shape).claimed(plan.regions, writes=True)
    gathers, scatters = (_is_indexed(plan, side) for side in ("SRC", "DST"))
    if gathers and scatters:
        raise StreamError("both gathers and scatters")
    if gathers or scatters:
        return _indexed(plan, command, source, destination, shape, gathers)

    def copy(machine: Machine) -> Array:
        values = source.read(machine)
        destination.write(machine, values)
        return values

    if source.region == CONSTANTS:  # weights on their way to faster memory
        copy(plan.known)
    return Operation(command, None, copy, tuple(plan.reads), Destination(destination))


def _dimensions(registers: Registers, side: str) -> int:
    return choose({0: 1, 1: 2, 2: 3}, registers[f"DMA0_{side}_REGION"].bits(9, 2), "the stride mode")


def _is_indexed(plan: Planning, side: str) -> bool:
    return plan.hardware.is_u85 and bool(plan.registers[f"DMA0_{side}_REGION"].bits(11))


def _side(plan: Planning, side: str, shape: Shape) -> FeatureMap:
    """An indexed side is the whole table that its indices can reach."""
    registers, (planes, rows, length) = plan.registers, shape
    if _is_indexed(plan, side):
        rows = registers["DMA0_IDX_MAX"].payload + 1
    if plan.hardware.is_u85:
        row_stride = registers.address(f"DMA0_{side}_STRIDE0") if rows > 1 else 0
        plane_stride = registers.address(f"DMA0_{side}_STRIDE1") if planes > 1 else 0
    else:
        dimensions = _dimensions(registers, side)
        row_stride = length + (registers.address("DMA0_SKIP0") if dimensions > 1 else 0)
        plane_stride = length * rows + registers.address("DMA0_SKIP1") if dimensions > 2 else row_stride * rows
    register = registers[f"DMA0_{side}_REGION"]
    region = INTERNAL if register.bits(8) else register.bits(0, 3)
    start = registers.address(f"DMA0_{side}")
    return FeatureMap.strided(region, start, (planes, rows, length), (plane_stride, row_stride))


def _indexed(
    plan: Planning, command: Command, source: FeatureMap, destination: FeatureMap, shape: Shape, gathers: bool
) -> Operation:
    registers, (planes, rows, _) = plan.registers, shape
    plane_stride = 4 * rows + (registers.address("DMA0_IDX_SKIP1") if planes > 1 else 0)
    region, start = registers["DMA0_IDX_REGION"].bits(0, 3), registers.address("DMA0_IDX")
    indices = plan.reading("indices", FeatureMap.strided(region, start, (planes, rows, 1), (plane_stride, 4), "<u4"))
    highest = registers["DMA0_IDX_MAX"].payload

    def run(machine: Machine) -> Array:
        chosen, values = indices.read(machine), source.read(machine)
        if chosen.max() > highest:
            raise StreamError(f"meets the index {chosen.view('<i4').flat[chosen.argmax()]}, outside 0 to {highest}")
        if gathers:
            result = np.take_along_axis(values, chosen, 2)
        else:
            result = destination.read(machine)
            np.put_along_axis(result, chosen, values, 2)
        destination.write(machine, result)
        return result

    return Operation(command, "GATHER" if gathers else "SCATTER", run, tuple(plan.reads), Destination(destination))
