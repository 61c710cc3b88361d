"""Defines the operators that give spectra. A graph has only real tensors, so these do too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.worker.ir import custom

_OF_THE_VALUE, _OF_THE_SIGNAL = 1e-3, 1e-6
"""A spectrum may be off by these shares of each value, and of the greatest amplitude that its signal could have."""


@custom.operator(like=lambda x: x.new_empty(*x.shape[:-1], 2, x.shape[-1] // 2 + 1))
def rfft(x: Tensor) -> Tensor:
    """Transforms the last axis, of size n, into `[2, n // 2 + 1]`: the real parts, and then the imaginary ones."""
    spectrum = torch.fft.rfft(x)
    return torch.stack([spectrum.real, spectrum.imag], -2)


def frames_of(
    signal: Tensor, size: int, count: int, hop: int, start: int, reflects: bool, emphasis: Sequence[float]
) -> Tensor:
    """Cuts frames from the last axis, the first at `start`. Beyond its ends, the signal is mirrored or 0.

    `emphasis` is empty, or begins with the factor by which each sample's predecessor is added to it. If two more
    factors follow, they make the first sample from the first two. Otherwise that sample is left out.
    """
    if emphasis:
        factor, *first = emphasis
        rest = signal[..., 1:] + factor * signal[..., :-1]
        signal = torch.cat([first[0] * signal[..., :1] + first[1] * signal[..., 1:2], rest], -1) if first else rest
    places, last = start + hop * torch.arange(count)[:, None] + torch.arange(size), signal.shape[-1] - 1
    mirrored = (last - (last - places.abs()).abs()).clamp(0, last)
    return signal[..., mirrored] * (reflects | (mirrored == places))


def _spectrum(signal: Tensor, window: Tensor, **framing: Any) -> Tensor:
    return torch.fft.rfft(frames_of(signal.double(), len(window), **framing) * window)  # type: ignore[no-any-return]


def _bands(amplitudes: Tensor, bank: Tensor | None, power: int, floor: float) -> Tensor:
    values = (amplitudes.square() + floor) ** (power / 2)
    return values if bank is None else functional.linear(values, bank.double())


def _parts(spectrum: Tensor) -> Tensor:
    return torch.cat([spectrum.real, spectrum.imag], -1)


def _spectrogram_shape(signal: Tensor, window: Tensor, count: int, *options: Any) -> Tensor:
    power, _, bank = (*options[4:], None)[:3]
    bins = len(window) // 2 + 1
    return window.new_empty(len(signal), count, len(bank) if bank is not None else bins if power else 2 * bins)


@custom.operator(like=_spectrogram_shape)
def spectrogram(
    signal: Tensor,
    window: Tensor,
    count: int,
    hop: int,
    start: int,
    reflects: bool,
    emphasis: list[float],
    power: int,
    floor: float,
    bank: Tensor | None = None,
) -> Tensor:
    """Transforms the frames of `[batch, samples]`, and gives `[batch, frames, values]`.

    With a `power` of 0, the values are the real parts and then the imaginary ones. Otherwise each bin gives
    `(re^2 + im^2 + floor)^(power / 2)`, and each row of a bank sums those with weights of at least 0.
    """
    spectrum = _spectrum(signal, window, count=count, hop=hop, start=start, reflects=reflects, emphasis=emphasis)
    return (_bands(spectrum.abs(), bank, power, floor) if power else _parts(spectrum)).float()


def spectrogram_bounds(
    signal: Tensor, window: Tensor, power: int, floor: float, bank: Tensor | None = None, **framing: Any
) -> tuple[Tensor, Tensor]:
    """Gives the least and the greatest result that arithmetic as good as single precision could have."""
    spectrum = _spectrum(signal, window, **framing)
    noise = _OF_THE_SIGNAL * window.abs().sum() * signal.double().abs().max()
    if not power:
        return _parts(spectrum) - noise, _parts(spectrum) + noise
    low, high = (_bands((spectrum.abs() + x).clamp(min=0), bank, power, floor) for x in (-noise, noise))
    return (low * (1 - _OF_THE_VALUE) - 1e-30).float(), (high * (1 + _OF_THE_VALUE) + 1e-30).float()
