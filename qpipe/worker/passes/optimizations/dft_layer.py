from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import graphs, spectra
from qpipe.worker.ir.rewrite import Builder, Constants

_FEWEST_TAPS, _FEWEST_ROWS = 32, 16
_TOLERANCE = 1e-3
"""A basis that was computed in single precision is off by about a tenth of this share of its peak."""


class DftLayer(Fix):
    """Replaces convolutions and linear layers whose weights are a windowed DFT with an FFT.

    Models that had to be exported without `torch.stft` hold its sines and cosines as weights, in one layer or in two.
    For 512 points, those take 1 MB. They are recognized by their values, in any order and with any signs and gains.
    """

    name = "dft-layer"
    kind = "optimization"
    satisfies = "budget"
    exact = False  # the FFT is more precise than the weights
    float_builds = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        constants, siblings = Constants(module), dict[object, dict[Node, Tensor]]()
        for node in graphs.calls(module, "conv1d", "linear", "matmul", "mm"):
            if (rows := _rows(node, constants)) is not None and rows.shape[1] >= _FEWEST_TAPS:
                siblings.setdefault((_signal(node), rows.shape[1], _framing(node)), {})[node] = rows
        for layers in siblings.values():
            if basis := _basis(torch.cat(list(layers.values())).double()):
                yield Repaired(next(iter(layers)), f"its weights are a DFT of {basis.size} points")
                _replace(layers, basis)


@dataclass(frozen=True)
class _Basis:
    size: int
    window: Tensor
    places: Tensor
    """Each row gives this element of the flattened spectrum, times its gain."""
    gains: Tensor


def _rows(node: Node, constants: Constants) -> Tensor | None:
    """Gives the weights by output channel, if the layer has constant ones for a signal of one channel."""
    given = graphs.arguments(node)
    signal, weight = list(given.values())[:2]
    if signal in constants or weight not in constants or not graphs.is_float(node):
        return None
    values: Tensor = constants[weight]
    if graphs.is_call(node, "conv1d"):
        return values[:, 0] if graphs.shape(signal)[-2] == 1 and _framing(node) else None
    return None if values.dim() != 2 else values if graphs.is_call(node, "linear") else values.T


def _signal(layer: Node) -> object:
    """Identifies a layer's input, which a model may reshape once for each of its layers."""
    source = graphs.source(layer)
    return (source.target, repr(source.args)) if graphs.moves_data(source) and not graphs.mutates(source) else source


def _framing(layer: Node) -> tuple[int, int] | None:
    """Gives the hop and the padding of a plain convolution."""
    given = graphs.arguments(layer)
    is_plain = (
        "stride" in given and not isinstance(given["padding"], str) and graphs.per_axis(given["dilation"], 1) == [1]
    )
    return (graphs.per_axis(given["stride"], 1)[0], graphs.per_axis(given["padding"], 1)[0]) if is_plain else None


def _basis(rows: Tensor) -> _Basis | None:
    count, taps = rows.shape
    if count < _FEWEST_ROWS or not rows.any():
        return None
    window = rows.square().sum(0).sqrt()  # since each bin has both a cosine and a sine
    window = window / window.max()
    for size in sorted({x for x in (taps, count - 2, count, 1 << (taps - 1).bit_length()) if taps <= x <= 4 * taps}):
        # One row is enough to rule out a layer of learned weights.
        if _fitted(rows[count // 3 :][:1], window, size) and (basis := _fitted(rows, window, size)):
            return basis
    return None


def _fitted(rows: Tensor, window: Tensor, size: int) -> _Basis | None:
    def transformed(x: Tensor) -> Tensor:
        return torch.flatten(spectra.rfft(functional.pad(x, (0, size - len(window)))), -2)

    bins = torch.arange(size // 2 + 1)
    # A squared cosine or sine is half of 1 plus or minus the cosine of twice the angle.
    doubled = torch.fft.fft(window.square(), size).real[2 * bins % size]
    energies = torch.cat([doubled[0] + doubled, doubled[0] - doubled]) / 2
    energies, products = energies.clamp(min=1e-9 * float(doubled[0])), transformed(rows * window)
    places = (products.square() / energies).argmax(1)
    gains = products.gather(1, places[:, None])[:, 0] / energies[places]
    usual = gains.abs().median()
    gains = torch.where((gains.abs() - usual).abs() < _TOLERANCE * usual, gains.sign() * usual, gains)
    gains = gains.where(gains.abs() > _TOLERANCE * gains.abs().max(), 0)
    angles = torch.outer(places % len(bins), torch.arange(len(window))).double() * 2 * torch.pi / size
    fitted = gains[:, None] * window * torch.where(places[:, None] < len(bins), angles.cos(), -angles.sin())
    fits = (fitted - rows).abs().max() <= _TOLERANCE * rows.abs().max()
    return _Basis(size, window.float(), places, gains.float()) if fits else None


def _replace(layers: dict[Node, Tensor], basis: _Basis) -> None:
    build, framing = Builder(first := next(iter(layers))), _framing(first)

    def spectrum(x: Tensor, window: Tensor) -> Tensor:
        if framing:
            hop, padding = framing
            x = (functional.pad(x, (padding, padding)) if padding else x).squeeze(-2).unfold(-1, len(window), hop)
        x = functional.pad(x * window, (0, basis.size - len(window))) if basis.size > len(window) else x * window
        return torch.flatten(spectra.rfft(x), -2)

    def channels(parts: Tensor, places: Tensor, gains: Tensor, bias: Tensor | None) -> Tensor:
        picked = parts.index_select(-1, places) * gains
        picked = picked if bias is None else picked + bias
        return picked.transpose(-1, -2).contiguous() if framing else picked

    whole = build.traced(spectrum, graphs.source(first), build.constant(basis.window))
    counts = [len(rows) for rows in layers.values()]
    for layer, *own in zip(layers, basis.places.split(counts), basis.gains.split(counts), strict=True):
        build = Builder(layer)
        build.replace(build.traced(channels, whole, *map(build.constant, own), graphs.arguments(layer).get("bias")))
