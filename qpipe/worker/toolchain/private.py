"""Wraps private names of torch and ExecuTorch that have no public equivalent."""

import importlib
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode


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
