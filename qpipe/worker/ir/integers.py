"""Multiplies integers by a real factor as integer kernels do, with a multiplier of 31 bits and a shift."""

import math

from torch import Tensor


def multiplier_and_shift(factor: float) -> tuple[int, int]:
    fraction, exponent = math.frexp(factor)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    return (multiplier, 31 - exponent) if multiplier < 2**31 else (multiplier // 2, 30 - exponent)


def rescaled(values: Tensor, factor: float, *, twice: bool = False) -> Tensor:
    """Takes int64. TFLite rounds twice: the product to 31 bits, and then a tie away from 0."""
    multiplier, shift = multiplier_and_shift(factor)
    away = 2**30 - (values < 0) * 2**31 if twice and shift > 31 else 0
    return (values * multiplier + away + (1 << shift - 1)) >> shift
