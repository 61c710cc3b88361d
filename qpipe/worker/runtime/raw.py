"""Views tensors as the bytes that the runtime and firmware have."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qpipe.facts import program


def memory(tensor: Tensor) -> NDArray[Any]:
    """Views a tensor's own memory as bytes, in the order in which they lie."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr()))


def laid_out(value: Tensor, layout: program.Tensor) -> bytes:
    return (
        value.reshape(layout.shape).permute(layout.dim_order).flatten().contiguous().view(torch.uint8).numpy().tobytes()
    )


def repeating_unit(data: bytes, periods: Iterable[int]) -> bytes:
    """Returns the first bytes, if the rest repeats them with one of these periods, and otherwise all."""
    return next((data[:period] for period in periods if data[period:] == data[:-period]), data)
