"""Which kernels exist, and what their arguments are called."""

import functools
import importlib.resources
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import executorch.backends.cortex_m.ops.operators
import executorch.kernels.quantized  # noqa: F401 (likewise, and the host's kernels)
import torch

T = TypeVar("T")

_LIBRARIES = (
    "kernels/portable/functions.yaml",
    "kernels/portable/custom_ops.yaml",
    "kernels/quantized/quantized.yaml",
    "backends/cortex_m/ops/operators.yaml",
)
_LATER_ARGUMENTS = ("output_scratch", "scratch", "ceil_mode", "activation_max", "activation_min")
"""What Cortex-M kernels have gained since ExecuTorch 1.1."""


@functools.cache
def on_device() -> frozenset[str]:
    """What firmware can link. The host's runtime has more, such as optimized kernels for Linear."""
    texts = (importlib.resources.files("executorch").joinpath(library).read_text() for library in _LIBRARIES)
    names = (name for text in texts for name in re.findall(r"^- (?:op|func): ([\w:.]+)", text, re.MULTILINE))
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)


def operator(name: str) -> Any:
    """The torch operator for a name such as `aten::add.out`, or None."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    except (AttributeError, RuntimeError):
        return None


def bind(name: str, values: Sequence[T]) -> dict[str, T] | None:
    """A call's values by name, without the results that follow them. None if they do not fit the signature."""
    if not (known := operator(name)):
        return None
    names = [argument.name for argument in known._schema.arguments]
    count = len(values) - min(1, len(known._schema.returns))
    for later in _LATER_ARGUMENTS if name.startswith("cortex_m::") else ():
        if len(names) > count and later in names:
            names.remove(later)
    return dict(zip(names, values, strict=False)) if len(names) in (count, len(values)) else None


def written(name: str) -> set[str]:
    """The arguments that a kernel writes to."""
    arguments = operator(name)._schema.arguments
    return {x.name for x in arguments if (x.alias_info and x.alias_info.is_write) or x.name.endswith("scratch")}
