"""Plans operations on one element of each input."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.feature_maps import Shape, element_type
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import Computation, operands, scales
from qpipe.worker.backends.ethos_u.interpreter.operations.scales import Scale, shift_right
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose

U55_MODES = {0: "MUL", 1: "ADD", 2: "SUB", 3: "MIN", 4: "MAX", 6: "ABS", 7: "CLZ", 8: "SHR", 9: "SHL"}
U85_MODES = U55_MODES | {
    10: "LSR",
    11: "DIV",
    16: "CMP_EQ",
    17: "CMP_NE",
    18: "CMP_GE",
    19: "CMP_GT",
    33: "AND",
    34: "OR",
    35: "XOR",
    36: "NOT",
    42: "AND_NOT",
}
_UNARY = ("ABS", "CLZ", "NOT")
_U55_SCALED = ("MUL", "ADD", "SUB", "ABS")
_U85_UNSCALED = ("SHR", "SHL", "LSR", "DIV")


def _mask(compare: np.ufunc) -> Callable[[Array, Array], Array]:
    return lambda a, b: np.where(compare(a, b), -1, 0)


def _leading_zeros(values: Array) -> Array:
    _, length = np.frexp(values & 0xFFFFFFFF)
    return np.asarray(32 - length, np.int64)


def _divide(a: Array, b: Array) -> Array:
    quotient: Array = np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1))
    return quotient


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "MUL": np.multiply,
    "ADD": np.add,
    "SUB": np.subtract,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "ABS": np.abs,
    "CLZ": _leading_zeros,
    "SHL": lambda a, b: a << (b & 31),
    "DIV": _divide,
    "CMP_EQ": _mask(np.equal),
    "CMP_NE": _mask(np.not_equal),
    "CMP_GE": _mask(np.greater_equal),
    "CMP_GT": _mask(np.greater),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "NOT": np.invert,
    "AND_NOT": lambda a, b: a & ~b,
}


def elementwise(plan: Planning, mode: str) -> Computation:
    """Plans the operation up to and including the output's scale, which not every mode has."""
    inputs = _u85_inputs(plan, mode) if plan.hardware.is_u85 else _u55_inputs(plan, mode)
    function, scale, shape = _function(plan, mode), _output_scale(plan, mode), plan.output_shape

    def compute(machine: Machine) -> Array:
        result = scale(function(*(input_scale(read(machine)) for read, input_scale in inputs)))
        return np.broadcast_to(result, (len(result), *shape))

    return compute


def _function(plan: Planning, mode: str) -> Callable[..., Array]:
    if mode == "SHR":
        rounding = scales.output_rounding(plan)
        return lambda a, b: shift_right(a, b & 63, rounding)
    if mode == "LSR":
        all_bits = (1 << 8 * element_type(plan.registers, "IFM").itemsize) - 1
        return lambda a, b: (a & all_bits) >> (b & 63)
    return _FUNCTIONS[mode]


def _output_scale(plan: Planning, mode: str) -> Scale:
    is_wide_input, is_wide_output = (element_type(plan.registers, name).itemsize > 2 for name in ("IFM", "OFM"))
    if plan.hardware.is_u85:
        is_scaled, only_shifts = mode not in _U85_UNSCALED, mode == "MUL" and is_wide_input
    else:
        is_scaled, only_shifts = mode in _U55_SCALED, is_wide_input or is_wide_output
    if not is_scaled:
        return Scale()
    scale = scales.whole_output(plan)
    return replace(scale, multiplier=1) if only_shifts else scale


def _broadcast(shape: Shape, axes: int) -> Shape:
    height, width, depth = (1 if axes >> axis & 1 else size for axis, size in enumerate(shape))
    return height, width, depth


def _u85_inputs(plan: Planning, mode: str) -> list[tuple[Computation, Scale]]:
    def operand(name: str) -> tuple[Computation, Scale]:
        axes = plan.registers[f"{name}_BROADCAST"].bits(0, 4)
        if axes == 8:
            read = operands.scalar(plan, name, plan.registers["OP_SCALAR"].payload)
        else:
            read = operands.tensor(plan, name, _broadcast(plan.output_shape, axes))
        return read, Scale() if mode in ("MUL", "DIV") else scales.u85_input(plan, name)

    return [operand("IFM")] if mode in _UNARY else [operand("IFM"), operand("IFM2")]


def _u55_inputs(plan: Planning, mode: str) -> list[tuple[Computation, Scale]]:
    first = operands.tensor(plan, "IFM", plan.output_shape)
    if mode in _UNARY:
        return [(first, Scale())]
    broadcast = plan.registers["IFM2_BROADCAST"]
    if broadcast.bits(7):
        second = operands.scalar(plan, "IFM2", plan.registers["IFM2_SCALAR"].parameter)
    else:
        second = operands.tensor(plan, "IFM2", _broadcast(plan.output_shape, broadcast.bits(0, 3)))
    in_order = (second, first) if broadcast.bits(6) else (first, second)
    return list(zip(in_order, _u55_summand_scales(plan) if mode in ("ADD", "SUB") else [Scale()] * 2, strict=True))


def _u55_summand_scales(plan: Planning) -> tuple[Scale, Scale]:
    """Either both get a 16-bit factor, or one gets a full scale and the other a fixed shift to the left."""
    precision, a, b = (plan.registers[name] for name in ("IFM_PRECISION", "OPA_SCALE", "OPB_SCALE"))
    headroom = 20 if element_type(plan.registers, "IFM").itemsize == 1 else 15
    rounding = scales.u55_rounding(precision)
    full, fixed = Scale(a.payload, a.bits(0, 6), rounding, first_rounding_at=31 - headroom), Scale(1 << headroom - 1)
    modes = {0: (Scale(a.payload & 0xFFFF), Scale(b.payload & 0xFFFF)), 1: (full, fixed), 2: (fixed, full)}
    return choose(modes, precision.bits(8, 2), "the input scaling")
