"""Converts values between the model's types and layouts and those of the program's inputs and outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qpipe.facts import Port


def pixel_map(port: Port) -> tuple[Tensor, Tensor]:
    """Gives the gain and the offset that turn a value of the model's into a pixel, in the model's layout."""
    assert port.mean and port.std
    shape = [-1, *[1] * (len(port.shape) - 2)]
    return torch.tensor(port.std).view(shape) * 255, torch.tensor(port.mean).view(shape) * 255


def as_pixels(x: Tensor, port: Port) -> Tensor:
    """Changes nothing if the port does not take pixels, or if these are its codes already."""
    if not (port.mean and x.is_floating_point()):
        return x
    gain, offset = pixel_map(port)
    return x * gain + offset


def encode(sample: Sequence[Tensor], ports: Sequence[Port]) -> list[Tensor]:
    return [_encoded(as_pixels(x, port), port) for x, port in zip(sample, ports, strict=True)]


def _encoded(x: Tensor, port: Port) -> Tensor:
    if port.scale is not None and x.is_floating_point():
        quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
        x = quantize(x, port.scale, port.zero_point, *port.limits, getattr(torch, port.dtype))
    return x.movedim(1, -1).contiguous() if port.layout else x


def decode(results: Sequence[Tensor], ports: Sequence[Port]) -> list[Tensor]:
    return [_decoded(x, port) for x, port in zip(results, ports, strict=True)]


def _decoded(x: Tensor, port: Port) -> Tensor:
    if port.layout:
        x = (x if port.varies else x.reshape(port.shape)).movedim(-1, 1).contiguous()
    return x if port.scale is None else (x.float() - (port.zero_point or 0)) * port.scale
