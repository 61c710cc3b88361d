"""Lets the runtime call Python, through shim.cpp."""

import ctypes
import math
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type

Handler = Callable[[bytes, list[Any]], None]
"""A handler takes a delegate's blob and the call's arguments. Its tensors are the runtime's own memory."""


class _Value(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("integer", c_int64),
        ("real", c_double),
        ("length", c_int64),
        ("data", c_void_p),
        ("sizes", POINTER(c_int32)),
        ("strides", POINTER(c_int32)),
    )

    def tensor(self) -> torch.Tensor:
        dtype, sizes = get_scalar_type(ScalarType(self.integer)), self.sizes[: self.length]
        if not (self.data and math.prod(sizes)):
            return torch.empty(sizes, dtype=dtype)
        memory = (ctypes.c_byte * (math.prod(sizes) * dtype.itemsize)).from_address(self.data)
        return torch.frombuffer(memory, dtype=dtype).as_strided(sizes, self.strides[: self.length])

    def integers(self) -> Any:
        return ctypes.cast(self.data, POINTER(c_int64))[: self.length]

    def reals(self) -> Any:
        return ctypes.cast(self.data, POINTER(c_double))[: self.length]


_KINDS: tuple[Callable[[_Value], Any], ...] = (
    lambda _: None,
    _Value.tensor,
    lambda value: value.integer,
    lambda value: value.real,
    lambda value: bool(value.integer),
    _Value.integers,
    _Value.reals,
)
_Callback = ctypes.CFUNCTYPE(c_bool, c_int, c_void_p, c_size_t, POINTER(_Value), c_size_t)


class Bridge:
    """A process has only one bridge, since the runtime's registries cannot be emptied."""

    def __init__(self, library: Path) -> None:
        self._register = ctypes.CDLL(str(library)).qpipe_register
        self._register.argtypes, self._register.restype = (c_char_p, c_bool, c_int, _Callback), c_bool
        self._callback = _Callback(self._call)
        self._handlers: list[Handler] = []
        self.error: Exception | None = None
        """This keeps why the last call failed, since an exception cannot pass through the runtime."""

    def register(self, name: str, handler: Handler) -> None:
        if not self._register(name.encode(), "::" not in name, len(self._handlers), self._callback):
            raise RuntimeError(f"the runtime refuses to register {name}")
        self._handlers.append(handler)

    def _call(self, slot: int, blob: int | None, size: int, values: Any, count: int) -> bool:
        try:
            arguments = [_KINDS[value.kind](value) for value in values[:count]]
            self._handlers[slot](ctypes.string_at(blob, size) if blob else b"", arguments)
        except Exception as error:
            self.error = error
            return False
        return True
