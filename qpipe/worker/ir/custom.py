"""Registers operators of qpipe's own with PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("qpipe", "FRAGMENT")


def operator(like: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Turns a function into an operator of its name. `like` takes the same arguments, and makes an empty result."""

    def register(function: Callable[..., Tensor]) -> Any:
        name, schema = function.__name__, torch.library.infer_schema(function, mutates_args=())
        _LIBRARY.define(name + schema)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"qpipe::{name}", like, lib=_LIBRARY)
        # A .pte calls the variant that writes to planned memory.
        _LIBRARY.define(f"{name}.out{schema.partition(') ->')[0]}, *, Tensor(a!) out) -> Tensor(a!)")
        return getattr(torch.ops.qpipe, name).default

    return register
