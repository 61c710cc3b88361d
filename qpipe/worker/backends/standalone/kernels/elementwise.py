"""Spells each elementwise operator as a C expression. Signed integers never overflow in these, whatever the input."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.standalone.expressions import Elementwise
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelWriter
from qpipe.worker.backends.standalone.views import View
from qpipe.worker.backends.tosa.graph import numpy_type

Operand = Callable[[int, str], str]
"""This spells the operand at a position. If that is a constant, it gets the name that is given."""

_ON_ANY_TYPE = {
    "BITWISE_AND": "{0} & {1}",
    "BITWISE_NOT": "~{0}",
    "BITWISE_OR": "{0} | {1}",
    "BITWISE_XOR": "{0} ^ {1}",
    "EQUAL": "{0} == {1}",
    "GREATER": "{0} > {1}",
    "GREATER_EQUAL": "{0} >= {1}",
    "LOGICAL_AND": "{0} && {1}",
    "LOGICAL_NOT": "!{0}",
    "LOGICAL_OR": "{0} || {1}",
    "LOGICAL_XOR": "!{0} != !{1}",
    "SELECT": "{0} ? {1} : {2}",
}
_ON_INTEGERS = _ON_ANY_TYPE | {
    "ABS": "{0} < 0 ? 0 - ({U}){0} : ({U}){0}",
    "ADD": "({U}){0} + ({U}){1}",
    "CLZ": "leading_zeros({0})",
    "INTDIV": "{1} == 0 || {1} == -1 ? ({T})(({U}){0} * ({U}){1}) : {0} / {1}",
    "LOGICAL_LEFT_SHIFT": "({U}){0} << ({1} & {last_bit})",
    "LOGICAL_RIGHT_SHIFT": "({U}){0} >> ({1} & {last_bit})",
    "MAXIMUM": "{0} > {1} ? {0} : {1}",
    "MINIMUM": "{0} < {1} ? {0} : {1}",
    "MUL": "({U}){0} * ({U}){1}",
    "SUB": "({U}){0} - ({U}){1}",
}
_ON_FLOATS = _ON_ANY_TYPE | {
    "ABS": "{0} > 0 ? {0} : 0 - {0}",
    "ADD": "{0} + {1}",
    "CEIL": "ceilf({0})",
    "COS": "cosf({0})",
    "ERF": "erff({0})",
    "EXP": "expf({0})",
    "FLOOR": "floorf({0})",
    "LOG": "logarithm({0})",
    "MAXIMUM": "{0} > {1} || {nan} != {nan} ? {0} : {1}",
    "MINIMUM": "{0} < {1} || {nan} != {nan} ? {0} : {1}",
    "MUL": "{0} * {1}",
    "NEGATE": "-{0}",
    "POW": "powf({0}, {1})",
    "RECIPROCAL": "1 / {0}",
    "RSQRT": "1 / sqrtf({0})",
    "SIGMOID": "1 / (1 + expf(-{0}))",
    "SIN": "sinf({0})",
    "SUB": "{0} - {1}",
    "TANH": "tanhf({0})",
}
_POWERS: dict[float | None, str] = {0.5: "sqrtf({0})", 2: "{0} * {0}"}
_REDUCED = {
    "HIGH_WORD": ("high_word({0}, {1}, {2})", "multiplier", "addend"),
    "MULTIPLY_ADD": ("{0} * {1} + {2}", "factor", "addend"),
    "OFFSET": ("{0} + {1}", "addend"),
    "ROUNDED_HIGH_WORD": ("rounded_high_word({0}, {1}, {2})", "multiplier", "addend"),
    "SHIFT_RIGHT": ("{0} >> {1}", "shift"),
    "SIGNED_HIGH_WORD": ("signed_high_word({0}, {1}, {2})", "multiplier", "addend"),
}
"""strength.py makes these. Each has a formula, and names for its constants. A missing addend is 0."""
ELEMENTWISE = {*_ON_INTEGERS, *_ON_FLOATS, "ARITHMETIC_RIGHT_SHIFT", "CAST", "CLAMP", "RESCALE", "TABLE"}


def spell(node: Elementwise, operand: Operand, writer: KernelWriter) -> str:
    """Gives the value of an operator, in its own C type."""
    source = node.operands[0].dtype
    match node.op:
        case "BIAS":
            return f"{operand(0, 'sum')} + {operand(1, 'bias')}"
        case "PRODUCT":
            left, right = operand(0, "input"), operand(1, "weights")
            return product(left, right, lambda at, name: operand(2 + at, name), node.dtype)
        case op if op in _REDUCED:
            text, *names = _REDUCED[op]
            named = zip(range(len(node.operands)), ["input", *names], strict=False)
            return text.format(*(operand(*pair) for pair in named), 0)
        case "SATURATE":
            text = f"clamp({operand(0, 'input')}, {node.attributes['low']}, {node.attributes['high']})"
        case "CLAMP":
            return _clamp(node, operand(0, "input"), writer)
        case "CAST":
            return _cast(operand(0, "input"), source, node.dtype)
        case "RESCALE":
            text = _rescale(node, operand)
        case "TABLE":
            assert node.table
            code, table = operand(0, "input"), writer.pointer("table", node.table)
            return f"{table}[{code} + 128]" if source == "int8" else f"interpolate({table}, {code})"
        case "POW" if isinstance(power := node.operands[1], View) and power.scalar in _POWERS:
            return _POWERS[power.scalar].format(operand(0, "input"))
        case "NEGATE" if source in ("int8", "int16"):
            negated = f"{operand(1, 'input_zero')} - {operand(0, 'input')} + {operand(2, 'output_zero')}"
            text = f"clamp({negated}, {limits(node.dtype)})"
        case "NEGATE" if source != "fp32":
            text = formula("SUB", node.dtype, ["0", operand(0, "input")])
        case "MUL" if isinstance(shift := node.operands[2], View) and shift.scalar:
            text = f"scale({operand(0, 'input')}, {operand(1, 'factor')}, {operand(2, 'shift')})"
        case "ARITHMETIC_RIGHT_SHIFT":
            value, places = operand(0, "input"), f"{operand(1, 'shift')} & {8 * numpy_type(source).itemsize - 1}"
            text = f"shift_and_round({value}, {places})" if node.attributes["round"] else f"{value} >> ({places})"
        case _:
            count = {"MUL": 2, "NEGATE": 1}.get(node.op, len(node.operands))
            operands = [operand(at, "operand" if at else "input") for at in range(count)]
            text = formula(node.op, node.dtype if node.op == "MUL" else source, operands, node.attributes)
    return converted(text, node.dtype)


def formula(op: str, dtype: str, operands: list[str], attributes: Mapping[str, Any] | None = None) -> str:
    if dtype == "fp32":
        return _ON_FLOATS[op].format(*operands, nan=operands[-1 if ignores_nan(attributes or {}) else 0])
    bits = 8 * numpy_type(dtype).itemsize
    return _ON_INTEGERS[op].format(*operands, T=C_TYPES[dtype], U=f"uint{bits}_t", last_bit=bits - 1)


def converted(text: str, dtype: str) -> str:
    if dtype == "fp32":
        return text
    is_a_call = text.partition("(")[0].isidentifier()
    return f"({C_TYPES[dtype]}){text}" if is_a_call and text.endswith(")") else f"({C_TYPES[dtype]})({text})"


def product(left: str, right: str, zero_point: Operand, accumulator: str) -> str:
    """Multiplies two codes. Only 8-bit ones have zero points."""
    if accumulator != "int32":
        return f"{left} * {right}"
    return f"({left} - {zero_point(0, 'input_zero')}) * ({right} - {zero_point(1, 'weight_zero')})"


def ignores_nan(attributes: Mapping[str, Any]) -> bool:
    return bool(attributes.get("nan_mode") == ts.NanPropagationMode.IGNORE)


def clamp_bounds(node: Elementwise) -> list[int | float]:
    return [
        np.frombuffer(bytes(node.attributes[key]), numpy_type(node.dtype), 1).item() for key in ("min_val", "max_val")
    ]


def is_signed(rescale: Elementwise) -> bool:
    return not (rescale.attributes["input_unsigned"] or rescale.attributes["output_unsigned"])


def rounds_twice(rescale: Elementwise) -> bool:
    return bool(rescale.attributes["rounding_mode"] == ts.RoundingMode.DOUBLE_ROUND)


def limits(dtype: str, is_unsigned: bool = False) -> str:
    return f"0, U{dtype.upper()}_MAX" if is_unsigned else f"{dtype.upper()}_MIN, {dtype.upper()}_MAX"


def _clamp(node: Elementwise, value: str, writer: KernelWriter) -> str:
    """strength.py has replaced every integer CLAMP."""
    low, high = (writer.learned(*pair, node.dtype) for pair in zip(("low", "high"), clamp_bounds(node), strict=True))
    is_low = f"!({value} > {low})" if ignores_nan(node.attributes) else f"{value} < {low}"
    return f"{is_low} ? {low} : {value} > {high} ? {high} : {value}"


def _cast(value: str, source: str, dtype: str) -> str:
    if dtype == "bool":
        return converted(f"{value} != 0", dtype)
    if source == "fp32":
        is_narrow = dtype in ("int8", "int16")
        return converted(f"clamp(nearest({value}), {limits(dtype)})" if is_narrow else f"nearest({value})", dtype)
    return f"({C_TYPES[dtype]}){value}"


def _rescale(node: Elementwise, operand: Operand) -> str:
    source, options, value = node.operands[0].dtype, node.attributes, operand(0, "input")
    if source in ("int8", "int16"):
        cast = f"(u{source}_t)" if options["input_unsigned"] else ""
        value = f"{cast}{value} - {cast}{operand(3, 'input_zero')}"
    function = "scale_twice_rounded" if rounds_twice(node) else "scale"
    scaled = f"{function}({value}, {operand(1, 'multiplier')}, {operand(2, 'shift')})"
    if node.dtype != "int32":
        cast = f"(u{node.dtype}_t)" if options["output_unsigned"] else ""
        scaled += f" + {cast}{operand(4, 'output_zero')}"
    return f"saturate({scaled}, {limits(node.dtype, options['output_unsigned'])})"
