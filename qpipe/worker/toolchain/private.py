"""Private names of torch and ExecuTorch, for which there is no public one."""

import importlib
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode


def pte_format() -> Any:
    """There is no public way to read a .pte into Python, or to write one back."""
    return importlib.import_module("executorch.exir._serialize._program")


def fake_mode(graph: torch.fx.Graph) -> Any:
    """New nodes need values from the same mode as their neighbours'."""
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    return detect_fake_mode(inputs) or FakeTensorMode()


def writes_to(tensor: torch.Tensor) -> int:
    """How often it has been changed in place, other than through `.data`."""
    return int(tensor._version)
