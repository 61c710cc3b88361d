"""A speed-up: the results' shapes of common operators whose result is just like their input.

Torch's cache of shapes refuses Q and DQ, which are most nodes. It misses the others at each new size of tensor, and
then works them out from a dozen smaller operators.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch


def shape_directly() -> None:
    dispatch = FakeTensorMode._cached_dispatch_impl

    def directly(mode: FakeTensorMode, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = None if kwargs else result_of(operator, mode, *args)
        return dispatch(mode, operator, types, args, kwargs) if result is None else result

    FakeTensorMode._cached_dispatch_impl = directly  # type: ignore[method-assign, assignment]


def result_of(operator: Any, mode: FakeTensorMode, *args: Any) -> Any:
    """None for a call that no rule is sure of."""
    rule = _RULES.get(getattr(operator, "_name", ""))
    return rule(*args) if rule and _is_plain(args[0]) and args[0].fake_mode is mode else None


def _is_plain(x: object) -> bool:
    """`is_contiguous` would allow any stride along an axis of one, which a result does not inherit."""
    if type(x) is not FakeTensor or x.constant is not None or x._has_symbolic_sizes_strides:
        return False
    shape = x.shape
    return x.stride() == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _like(x: FakeTensor, dtype: torch.dtype) -> FakeTensor:
    return _beside(x, x.shape, x.stride(), dtype)


def _beside(x: FakeTensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> FakeTensor:
    with no_dispatch():
        empty = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return FakeTensor(x.fake_mode, empty, x.fake_device)


def _quantized(x: FakeTensor, *others: Any) -> FakeTensor | None:
    return _like(x, others[-1]) if x.dtype == torch.float32 else None


def _dequantized(x: FakeTensor, *others: Any) -> FakeTensor | None:
    return _like(x, torch.float32) if x.dtype == others[-1] else None


def _clamped_in_place(x: FakeTensor, low: float = -1, high: float = 1) -> FakeTensor | None:
    return x if x.dtype == torch.float32 and low <= high else None


def _normalized(x: FakeTensor, *others: Any) -> tuple[FakeTensor, ...] | None:
    """On a CPU, a batch norm that is not training keeps no statistics."""
    if x.dtype != torch.float32 or x.fake_device.type != "cpu":
        return None
    if not all(_is_plain(y) and y.shape == x.shape[1:2] for y in others[:4]):
        return None
    return _like(x, x.dtype), _beside(x, (0,), (1,), x.dtype), _beside(x, (0,), (1,), x.dtype)


_RULES: dict[str, Callable[..., Any]] = {
    "quantized_decomposed::quantize_per_tensor": _quantized,
    "quantized_decomposed::dequantize_per_tensor": _dequantized,
    "quantized_decomposed::dequantize_per_channel": _dequantized,
    "aten::hardtanh_": _clamped_in_place,
    "aten::relu_": _clamped_in_place,
    "aten::_native_batch_norm_legit_no_training": _normalized,
}
