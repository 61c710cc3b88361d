"""Computes CMSIS-NN's softmax of 8-bit codes, bit for bit. ExecuTorch's reference computes it in float.

The method is gemmlowp's. Numbers are 32-bit fixed point, held here in 64 bits, and Qm.n has n bits of fraction.
"""

import math
from typing import Any

import torch
from torch import Tensor

from qpipe.worker.backends.cortex_m.limits import SOFTMAX_FRACTION_BITS

_ONE = (1 << 31) - 1
"""Q0.31 gets no nearer to 1."""
_SUM_INTEGER_BITS = 12


def softmax(given: dict[str, Any]) -> Tensor:
    codes = given["input"].long()
    differences = codes - codes.amax(-1, keepdim=True)
    exponents = _product(differences.clamp(min=given["diff_min"]) << given["input_shift"], given["input_multiplier"])
    powers = _exp(exponents) * (differences >= given["diff_min"])
    total = _halved(powers, _SUM_INTEGER_BITS).sum(-1, keepdim=True)
    bits = torch.frexp(total.double()).exponent.long()
    mantissa = (total << 32 >> bits) - (1 << 31)  # total is 1 + mantissa, times a power of two
    shares = _halved(_product(_reciprocal(mantissa), powers), bits + _SUM_INTEGER_BITS - 9)
    return (shares - 128).clamp(max=127)


def _fixed(value: float, fraction_bits: int = 31) -> int:
    return round(math.ldexp(value, fraction_bits))


def _product(first: Tensor, second: Tensor | int) -> Tensor:
    """Multiplies two numbers in Q0.31, rounding halves up."""
    return (first * second + (1 << 30)) >> 31


def _halved(x: Tensor, times: Tensor | int) -> Tensor:
    """Shifts right, rounding halves away from zero."""
    return x.sign() * (((x.abs() >> (times - 1)) + 1) >> 1)


def _exp(x: Tensor) -> Tensor:
    """Maps Q5.26, at most zero, to Q0.31: a Taylor series about -1/8, times a factor for each bit of whole quarters."""
    quarter = _fixed(1 / 4, SOFTMAX_FRACTION_BITS)
    rest = x % quarter - quarter
    offset = (rest << 31 - SOFTMAX_FRACTION_BITS) + _fixed(1 / 8)
    square = _product(offset, offset)
    higher = _product(_halved(_product(square, square), 2) + _product(square, offset), _fixed(1 / 3))
    centre = _fixed(math.exp(-1 / 8))
    result = centre + _product(offset + _halved(higher + square, 1), centre)
    for bit in range(7):
        has_bit = (rest - x) & (quarter << bit) != 0
        result = torch.where(has_bit, _product(result, _fixed(math.exp(-(2**bit) / 4))), result)
    return result.masked_fill(x == 0, _ONE)


def _reciprocal(x: Tensor) -> Tensor:
    """Computes 1 / (1 + x) in Q0.31, by three steps of Newton's method in Q2.29."""
    half = (x + _ONE + 1) >> 1
    estimate = _fixed(48 / 17, 29) + _product(half, _fixed(-32 / 17, 29))
    for _ in range(3):
        estimate = estimate + 4 * _product(estimate, _fixed(1, 29) - _product(half, estimate))
    return (2 * estimate).clamp(max=_ONE)
