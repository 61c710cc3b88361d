"""Plans pools and reductions. A 1x1 pool is also how the NPU copies, rescales and transposes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import Computation, convolution, operands
from qpipe.worker.backends.ethos_u.interpreter.operations.window import Window, WindowAxis
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning

U55_MODES = dict(enumerate(("MAX", "AVERAGE", "REDUCE_SUM")))
U85_MODES = dict(enumerate((*U55_MODES.values(), "SUM", "NONE", "MIN", "ARGMAX_X", "ARGMAX_Y")))
_BEYOND_ANY = 1 << 40


def divides_by_itself(plan: Planning, mode: str) -> bool:
    """On the U55 and U65 an average with no padding is a sum, and its scale does the dividing."""
    return mode == "AVERAGE" and (plan.hardware.is_u85 or Window.from_registers(plan).is_padded)


def pool(plan: Planning, mode: str) -> Computation:
    if mode == "NONE":
        nothing = np.zeros((1, *plan.output_shape), np.int64)
        return lambda _: nothing
    window = Window.from_registers(plan)
    depth = plan.registers.size("IFM_DEPTH") if mode == "REDUCE_SUM" else plan.output_shape[2]
    reach = window.reach(convolution.input_slices(plan, window) if mode == "REDUCE_SUM" else ())
    read = operands.tensor(plan, "IFM", window.input_shape(depth), reach)
    if mode == "REDUCE_SUM":
        if plan.output_shape[2] > 1:
            raise StreamError("sums over all channels into more than one")
        return lambda machine: _reduced(window, np.add, read(machine).sum(3, keepdims=True))
    if mode == "MAX":
        return lambda machine: _reduced(window, np.maximum, read(machine), -_BEYOND_ANY)
    if mode == "MIN":
        return lambda machine: _reduced(window, np.minimum, read(machine), _BEYOND_ANY)
    if mode.startswith("ARGMAX"):
        return _argmax(window, read, across=mode == "ARGMAX_X")
    if divides_by_itself(plan, mode):
        return _average(window, read)
    return lambda machine: _reduced(window, np.add, read(machine))


def _windows(values: Array, axis: WindowAxis, index: int) -> Array:
    """Adds a last axis for the positions within each window."""
    windows = sliding_window_view(values, axis.reach, index)
    return windows[*[slice(None)] * index, :: axis.stride, ..., :: axis.dilation]


def _reduced(window: Window, function: np.ufunc, values: Array, padding: int = 0) -> Array:
    values = window.spread(values, padding)
    for index, axis in ((1, window.y), (2, window.x)):
        if axis.size > 1 or axis.stride > 1:
            values = function.reduce(_windows(values, axis, index), -1)
    return values


def _average(window: Window, read: Computation) -> Computation:
    """Averages the elements that are not padding, with halves rounded away from zero."""
    counts = _reduced(window, np.add, np.ones((1, *window.input_shape(1)), np.int64))
    if not counts.all():
        raise StreamError("averages a window that holds only padding")

    def average(machine: Machine) -> Array:
        sums = _reduced(window, np.add, read(machine))
        result: Array = np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts))
        return result

    return average


def _argmax(window: Window, read: Computation, *, across: bool) -> Computation:
    """Gives the first maximum's index, above 16 bits of its value, which the scale then shifts out."""
    if (window.y if across else window.x).size > 1:
        raise StreamError("looks for an index in a window of two dimensions")

    def argmax(machine: Machine) -> Array:
        windows = _windows(_windows(window.spread(read(machine), -_BEYOND_ANY), window.y, 1), window.x, 2)
        line = windows[..., 0, :] if across else windows[..., 0]
        result: Array = line.argmax(-1) << 16 | line.max(-1) & 0xFFFF
        return result

    return argmax
