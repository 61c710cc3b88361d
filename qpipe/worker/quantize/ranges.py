"""What calibration finds: each observer's scale and zero point, kept apart from the graph that they are for."""

import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.fx import GraphModule, map_arg
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, PlaceholderObserver

from qpipe.worker.ir import eager, graphs
from qpipe.worker.quantize import observers

_FILE = "ranges.safetensors"


def save(calibrated: GraphModule, folder: Path) -> None:
    found = {}
    for index, observer in enumerate(choosing(calibrated)):
        scale, zero_point = observer.calculate_qparams()
        pin(observer, scale, zero_point)  # it is asked again, and its search is slow
        found[f"{index}.scale"] = torch.as_tensor(scale).contiguous().clone()
        found[f"{index}.zero_point"] = torch.as_tensor(zero_point).contiguous().clone()
    safetensors.torch.save_file(found, folder / _FILE)


def restore(prepared: GraphModule, folder: Path, sample: Sequence[Tensor]) -> None:
    """Make a graph that has not been calibrated answer as the calibrated one did."""
    found, waiting = safetensors.torch.load((folder / _FILE).read_bytes()), choosing(prepared)
    if any(hasattr(observer, "convert") for observer in observers.groups(prepared)):
        list(eager.run(prepared, [sample]))  # such an observer writes its own Q and DQ, from the shapes that it saw
    for index, observer in enumerate(waiting):
        pin(observer, found[f"{index}.scale"], found[f"{index}.zero_point"])


def choosing(module: GraphModule) -> list[Any]:
    """Those that choose a range ahead of time. That of a bias follows from two others."""
    found = (x for x in observers.groups(module) if hasattr(x, "calculate_qparams"))
    passive = PlaceholderObserver | DerivedObserverOrFakeQuantize
    return [x for x in found if not isinstance(x, passive) and not getattr(x, "is_dynamic", False)]


def choose(observer: Any, low: float, high: float) -> None:
    """In the place of the range that it would choose."""
    pin(observer, *observer._calculate_qparams(torch.tensor(low), torch.tensor(high)))


def pin(observer: Any, scale: Tensor, zero_point: Tensor) -> None:
    observer.calculate_qparams = lambda: (scale, zero_point)


def digest(prepared: GraphModule) -> str:
    """Of the operators, their arguments and the weights, whatever their names."""
    numbers = {node: index for index, node in enumerate(prepared.graph.nodes)}
    summary = hashlib.sha256()
    for node in numbers:
        stored = graphs.attribute(prepared, node) if node.op == "get_attr" else None
        weight = zlib.crc32(graphs.raw_bytes(stored)) if isinstance(stored, Tensor) else None
        operator = graphs.schema(node) or node.op
        summary.update(f"{operator} {map_arg((node.args, node.kwargs), numbers.get)} {weight}".encode())
    return summary.hexdigest()
