"""Wraps private names of torch and ExecuTorch that have no public equivalent."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from traceback import StackSummary
from typing import Any
from unittest import mock

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.proxy import TracerBase


def pte_format() -> Any:
    """Returns the module that reads a .pte into Python objects and writes them back."""
    return importlib.import_module("executorch.exir._serialize._program")


def fake_mode(graph: torch.fx.Graph) -> Any:
    """Returns the mode of a graph's values, which the values of new nodes have to share."""
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    return detect_fake_mode(inputs) or FakeTensorMode()


def writes_to(tensor: torch.Tensor) -> int:
    """Counts how often a tensor has been changed in place, other than through `.data`."""
    return int(tensor._version)


@contextmanager
def unwinding_modules() -> Iterator[None]:
    """Lets a trace go on after an exception has left some modules, which the tracer would still take for running."""
    stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
    depth = len(stack)
    yield
    while len(stack) > depth:
        stack.popitem()


def recording_frames(is_wanted: Callable[[str], bool]) -> AbstractContextManager[object]:
    """Has a trace record the frames in some files for each node, besides those of functions named `forward`."""

    def kept(_: object, stack: StackSummary) -> StackSummary:
        traced = itertools.dropwhile(lambda frame: frame.name != "export", stack)
        return StackSummary.from_list([x for x in traced if x.name == "forward" or is_wanted(x.filename)])

    return mock.patch.object(TracerBase, "_filter_traceback_frames", kept)


def new_fake_mode() -> Any:
    """Makes a mode in which tensors have only shapes and types, and may meet real ones."""
    return FakeTensorMode(allow_non_fake_inputs=True)
