"""Infers the results of Q and DQ directly. They are most of a graph's nodes, and torch's shape cache refuses them."""

import math
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch

from qpipe.worker.toolchain.patching import replaces

_QUANTIZE = "quantized_decomposed::quantize_per_tensor"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor", "quantized_decomposed::dequantize_per_channel"


@replaces("torch/_subclasses/fake_tensor.py", "torch/ao/quantization/fx/_decomposed.py", digest="971556c4d1ad")
def shape_q_and_dq_directly() -> None:
    dispatch = FakeTensorMode._cached_dispatch_impl

    def directly(mode: FakeTensorMode, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = None if kwargs else result_of(operator, mode, *args)
        return dispatch(mode, operator, types, args, kwargs) if result is None else result

    FakeTensorMode._cached_dispatch_impl = directly  # type: ignore[method-assign, assignment]


def result_of(operator: Any, mode: FakeTensorMode, *args: Any) -> FakeTensor | None:
    """Returns None for any call but a Q or DQ of a plain tensor of the right type."""
    if (name := getattr(operator, "_name", "")) != _QUANTIZE and name not in _DEQUANTIZE:
        return None
    x, coded = args[0], args[-1]
    taken, given = (torch.float32, coded) if name == _QUANTIZE else (coded, torch.float32)
    if not (_is_plain(x) and x.fake_mode is mode and x.dtype == taken):
        return None
    with no_dispatch():
        empty = torch.empty_strided(x.shape, x.stride(), dtype=given, device="meta")
    return FakeTensor(mode, empty, x.fake_device)


def _is_plain(x: object) -> bool:
    if type(x) is not FakeTensor or x.constant is not None or x._has_symbolic_sizes_strides:
        return False
    # `is_contiguous` would allow any stride along an axis of size one, which a result does not inherit.
    shape = x.shape
    return x.stride() == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
