"""Plans the U85's resize."""

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.footprints import Box
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import Computation, operands
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import signed

MODES = {0: "BILINEAR", 2: "NEAREST"}
_FRACTION_BITS = 16


class _Axis:
    """An axis has the two inputs around each output, and the output's distance from the first, times `unit`."""

    def __init__(self, plan: Planning, axis: str, dimension: str) -> None:
        registers, steps = plan.registers, plan.registers[f"RESIZE_{axis}"]
        self.size, self.unit = registers.size(f"KERNEL_{dimension}"), registers.size(f"RESIZE_{axis}_SCALE_N")
        step = steps.bits(0, 4) * self.unit + (steps.payload & 0x7FF)
        across_block = steps.bits(4, 11) * self.unit + (steps.payload >> 16 & 0x7FF)
        block, within = np.divmod(np.arange(registers.size(f"OFM_{dimension}")), registers.size(f"OFM_BLK_{dimension}"))
        start = signed(registers[f"RESIZE_{axis}_OFFSET"].parameter, 12)
        whole, self.past = np.divmod(start + block * (across_block + step) + within * step, self.unit)
        self.first, self.second = (np.clip(index, 0, self.size - 1) for index in (whole, whole + 1))

    def under(self, outputs: range) -> range:
        return range(self.first[outputs[0]], self.second[outputs[-1]] + 1)

    def nearest(self, values: Array, axis: int) -> Array:
        return values.take(np.where(2 * self.past >= self.unit, self.second, self.first), axis)

    def interpolated(self, values: Array, axis: int) -> Array:
        past = self.past.reshape(-1, *[1] * (3 - axis))
        result: Array = values.take(self.first, axis) * (self.unit - past) + values.take(self.second, axis) * past
        return result


def resize(plan: Planning, mode: str) -> Computation:
    y, x = _Axis(plan, "Y", "HEIGHT"), _Axis(plan, "X", "WIDTH")

    def reach(block: Box) -> list[Box]:
        return [(y.under(block[0]), x.under(block[1]), block[2])]

    read = operands.tensor(plan, "IFM", (y.size, x.size, plan.output_shape[2]), reach)
    sample = _Axis.nearest if mode == "NEAREST" else _Axis.interpolated

    def compute(machine: Machine) -> Array:
        return sample(x, sample(y, read(machine), 1), 2) << _FRACTION_BITS

    return compute
