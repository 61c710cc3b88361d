"""Reads and sets the ranges that observers choose."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, PlaceholderObserver

from qpipe.worker.quantize import observers


def choosing(module: GraphModule) -> list[Any]:
    """Lists the observers that choose a range ahead of time. That of a bias follows from two others."""
    found = (x for x in observers.groups(module) if hasattr(x, "calculate_qparams"))
    passive = PlaceholderObserver | DerivedObserverOrFakeQuantize
    return [x for x in found if not isinstance(x, passive) and not getattr(x, "is_dynamic", False)]


def choose(observer: Any, low: float, high: float) -> None:
    """Overrides the range that it would choose."""
    pin(observer, *observer._calculate_qparams(torch.tensor(low), torch.tensor(high)))


def pin(observer: Any, scale: Tensor, zero_point: Tensor) -> None:
    observer.calculate_qparams = lambda: (scale, zero_point)
