"""Expresses each of PyTorch's Fourier transforms with `spectra.rfft` alone, and with complex numbers as pairs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from qpipe.worker.ir import spectra

TRANSFORMS = ("rfft", "irfft", "fft", "ifft")


class Complex(NamedTuple):
    real: Any
    imag: Any

    @classmethod
    def of(cls, x: Any) -> "Complex":
        """Takes a tensor or a number too."""
        return cls(x, torch.zeros_like(x)) if isinstance(x, Tensor) else cls(x.real, x.imag)

    def each(self, function: Callable[[Tensor], Any]) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)


def _resized(x: Tensor, size: int) -> Tensor:
    return (
        x
        if x.shape[-1] == size
        else x[..., :size]
        if x.shape[-1] > size
        else functional.pad(x, (0, size - x.shape[-1]))
    )


def _half_spectrum(x: Tensor) -> Complex:
    parts = spectra.rfft(x)
    return Complex(parts.select(-2, 0), parts.select(-2, 1))


def _mirrored(half: Complex, size: int) -> Complex:
    """Completes the spectrum of a real signal, whose upper bins are the conjugates of its lower ones."""
    upper = half.each(lambda x: x[..., 1 : (size + 1) // 2].flip(-1)).conjugate()
    return Complex(*(torch.cat(pair, -1) for pair in zip(half, upper, strict=True)))


def _spectrum(z: Any, size: int) -> Complex:
    if isinstance(z, Tensor):
        return _mirrored(_half_spectrum(_resized(z, size)), size)
    real, imag = z.each(lambda x: _spectrum(x, size))
    return Complex(real.real - imag.imag, real.imag + imag.real)


def _signal(half: Complex, size: int) -> Tensor:
    """Inverts by way of the Hartley transform, which is its own inverse and is the real less the imaginary part."""
    bins = half.each(lambda x: _resized(x, size // 2 + 1))
    has_phase = torch.arange(size // 2 + 1) * 2 % size != 0  # PyTorch ignores that of the first and the middle bin
    whole = _mirrored(Complex(bins.real, bins.imag * has_phase.float()), size)
    again = _spectrum(whole.real - whole.imag, size)
    result: Tensor = again.real - again.imag
    return result


def transform(name: str, z: Any, size: int | None, axis: int, norm: str | None) -> Any:
    def turned(x: Tensor) -> Tensor:
        return x if axis % x.dim() == x.dim() - 1 else x.transpose(axis, -1)

    z = pytree.tree_map(turned, z)
    length = pytree.tree_leaves(z)[0].shape[-1]
    size = size or (2 * (length - 1) if name == "irfft" else length)
    match name:
        case "rfft":
            result: Any = _half_spectrum(_resized(z, size))
        case "irfft":
            result = _signal(Complex.of(z), size)
        case "fft":
            result = _spectrum(z, size)
        case _:
            result = _spectrum(Complex.of(z).conjugate(), size).conjugate()
    is_divided = (norm == "forward") != name.startswith("i")
    gain = size**-0.5 if norm == "ortho" else 1 / size if is_divided else 1
    return pytree.tree_map(lambda x: turned(x if gain == 1 else x * gain), result)


def along_axes(name: str, z: Any, sizes: list[int] | None, axes: list[int] | None, norm: str | None) -> Any:
    """Only the last axis is real. It comes first in a transform, and last in its inverse."""
    axes = list(range(-(len(sizes) if sizes else pytree.tree_leaves(z)[0].dim()), 0) if axes is None else axes)
    names = [*[name.replace("r", "")] * (len(axes) - 1), name]
    steps = list(zip(names, sizes or [-1] * len(axes), axes, strict=True))
    for step, size, axis in steps if name == "irfft" else reversed(steps):
        z = transform(step, z, None if size == -1 else size, axis, norm)
    return z


def stft(
    self: Any,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    center: bool = False,
    pad_mode: str = "reflect",
    align_to_window: bool | None = None,
) -> Any:
    signal, width = self, win_length or n_fft
    margins = (n_fft - width) // 2, n_fft - width - (n_fft - width) // 2
    window = torch.ones(width) if window is None else window

    def frames(x: Tensor) -> Tensor:
        if center:
            x = functional.pad(x.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).squeeze(-2)
        elif align_to_window:
            x = functional.pad(x, [margins[0]] * 2)
        return x.unfold(-1, n_fft, hop_length or n_fft // 4) * (
            functional.pad(window, margins) if any(margins) else window
        )

    name = "fft" if onesided is False or isinstance(signal, Complex) else "rfft"
    spectrum = transform(name, pytree.tree_map(frames, signal), n_fft, -1, "ortho" if normalized else None)
    spectrum = spectrum.each(lambda x: x.transpose(-1, -2))
    return (
        spectrum
        if return_complex or (return_complex is None and isinstance(signal, Complex))
        else torch.stack(spectrum, -1)
    )
