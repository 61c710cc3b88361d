"""Every use of a private name of torch or ExecuTorch that is not a backend's own, each with its reason."""

import os
from typing import Any

import torch
from executorch.exir._serialize._program import PTEFile, deserialize_pte_binary, serialize_pte_binary
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode

# There is no public way to read a .pte into Python, or to write one back.
__all__ = ["PTEFile", "deserialize_pte_binary", "serialize_pte_binary"]


def fake_mode(graph: torch.fx.Graph) -> Any:
    """New nodes need values from the same mode as their neighbours'."""
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    return detect_fake_mode(inputs) or FakeTensorMode()


def warm_up() -> None:
    pass


def speed_up() -> None:
    os.environ
