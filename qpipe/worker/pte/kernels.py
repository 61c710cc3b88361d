"""Finds out which kernels exist, and what their arguments are called."""

import functools
import importlib.resources
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import executorch.kernels.quantized  # noqa: F401 (registers the operators, and the host's kernels)
import torch

from qpipe import targets
from qpipe.facts.program import Tensor
from qpipe.worker.pte import support

T = TypeVar("T")


@functools.cache
def on_device() -> frozenset[str]:
    """Lists what firmware can link. The host's runtime has more, such as optimized kernels for Linear."""
    manifests = {library.manifest for library in targets.KERNEL_LIBRARIES}
    texts = (importlib.resources.files("executorch").joinpath(manifest).read_text() for manifest in manifests)
    names = (name for text in texts for name in re.findall(r"^- (?:op|func): ([\w:.]+)", text, re.MULTILINE))
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)


def operator(name: str) -> Any:
    """Finds the torch operator for a name such as `aten::add.out`, or None."""
    support.for_kernel(name)  # which registers it
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    except (AttributeError, RuntimeError):
        return None


def bind(name: str, values: Sequence[T]) -> dict[str, T] | None:
    """Names a call's values, without the results that follow them. It gives None if they do not fit the signature."""
    if not (known := operator(name)):
        return None
    names = [argument.name for argument in known._schema.arguments]
    count = len(values) - min(1, len(known._schema.returns))
    library = support.for_kernel(name)
    for later in library.later_arguments if library else ():
        if len(names) > count and later in names:
            names.remove(later)
    return dict(zip(names, values, strict=False)) if len(names) in (count, len(values)) else None


def written(name: str) -> list[str]:
    """Names the arguments that a kernel writes to."""
    arguments = operator(name)._schema.arguments
    return [x.name for x in arguments if (x.alias_info and x.alias_info.is_write) or x.name.endswith("scratch")]


def has_its_types(name: str, bound: Mapping[str, Any]) -> bool:
    """Tells whether a call's arguments have their declared types. ATen's own vary too much by release to say."""

    def fits(declared: str, value: object) -> bool:
        if declared in ("Tensor", "Optional[Tensor]"):
            return isinstance(value, Tensor) or (value is None and declared != "Tensor")
        if declared == "List[int]":
            return isinstance(value, list) and all(isinstance(item, int) for item in value)
        return isinstance(value, int | float) or declared not in ("int", "float", "bool")

    arguments = () if name.startswith("aten::") else operator(name)._schema.arguments
    return all(fits(str(x.type), bound[x.name]) for x in arguments if x.name in bound)
