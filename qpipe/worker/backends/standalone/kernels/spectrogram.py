"""Writes the kernel of a spectrogram, in float or, for a core without an FPU, in block floating point."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from qpipe.worker.backends.standalone.kernels import butterflies
from qpipe.worker.backends.standalone.kernels.custom import CustomStage
from qpipe.worker.backends.standalone.kernels.writer import KernelUse, KernelWriter, render
from qpipe.worker.backends.standalone.views import Buffer, View
from qpipe.worker.backends.tosa.graph import Array

_PCM_FRACTION = 14
"""An int16 sample gets so many bits of fraction, which leaves room for the pre-emphasis."""


class SpectrogramStage(CustomStage):
    @functools.cached_property
    def _arithmetic(self) -> butterflies.Arithmetic:
        return butterflies.Arithmetic(self.core.has_fpu)

    @property
    def _signal(self) -> View:
        return self.arguments["signal"]  # type: ignore[no-any-return]

    @property
    def _size(self) -> int:
        return int(self.arguments["window"].shape[0])

    @property
    def _is_in_place(self) -> bool:
        """Tells whether the operand is one frame that nothing reads afterwards, so that the FFT may overwrite it."""
        given, signal = self.arguments, self._signal
        is_a_frame = (signal.shape, signal.dtype, given["count"], given["start"]) == ((1, self._size), "fp32", 1, 0)
        return is_a_frame and not given["emphasis"] and signal.buffer in self.call.consumed

    def scratch_bytes(self, *, by_rows: bool) -> int:
        return 0 if self._is_in_place else 4 * self._size

    @property
    def leads(self) -> Mapping[Buffer, int]:
        """A frame's results have to end before the first sample that any later frame reads."""
        given, signal, (batch, count, values) = self.arguments, self._signal, self.call.destination.shape
        if self._is_in_place or not signal.is_whole or signal.buffer.is_constant:
            return {}
        length, starts = signal.shape[1], given["start"] + given["hop"] * np.arange(count)
        mirrored = 2 * (length - 2) - (starts + self._size) if given["reflects"] else starts
        lowest = np.minimum(starts, mirrored).clip(1) - 1 + length * np.arange(batch)[:, None]
        needed = np.minimum.accumulate(lowest.ravel()[::-1])[::-1] * signal.buffer.element_bytes
        return {signal.buffer: int((4 * values * np.arange(1, batch * count) - needed[1:]).max(initial=0))}

    def write(self, name: str, *, by_rows: bool) -> KernelUse:
        kernel, given, signal, arithmetic = KernelWriter(), self.arguments, self._signal, self._arithmetic
        plan, window = butterflies.radices(self._size), given["window"].values() / 2  # unpacking doubles each bin
        taps = np.flatnonzero(window) if window.any() else [0]
        window, window_exponent = self._normalized(window[taps[0] : taps[-1] + 1], np.abs(window).max())
        length = signal.shape[1] - (len(given["emphasis"]) == 1)
        if self._is_in_place:
            kernel.result(signal, "signal")
        else:
            kernel.pointer("signal", signal)
            kernel.scratch()
        self._constant(kernel, "window", window)
        self._constant(kernel, "twiddles", butterflies.twiddles(plan))
        kernel.pointer("places", View.constant("places", _index_type(self._size), butterflies.places(plan)))
        framing = {key: given[key] for key in ("count", "hop", "start")}
        kernel.parameters(batch=signal.shape[0], pitch=signal.shape[1], size=self._size, **framing)
        kernel.parameters(first=int(taps[0]), end=int(taps[-1]) + 1, outputs=self.call.destination.shape[2])
        last = given["start"] + given["hop"] * (given["count"] - 1) + taps[-1]
        if is_padded := given["start"] + taps[0] < 0 or last >= length:
            kernel.parameters(length=length)
        is_fixed_pcm = signal.dtype == "int16" and not arithmetic.is_float
        for key, factor in zip(("emphasis", "of_first", "of_second"), given["emphasis"], strict=False):
            kernel.parameter(key, *((round(factor * 2**30), "int32") if is_fixed_pcm else (factor, "fp32")))
        if given["floor"]:
            kernel.parameter("least_power", given["floor"], "fp32")
        if not arithmetic.is_float:
            headroom = sum(map(butterflies.growth, (*plan, 4)))
            kernel.learned("gain", window_exponent + headroom - _PCM_FRACTION * is_fixed_pcm)
        text = render(
            "spectrogram.c",
            arithmetic=arithmetic,
            is_pcm=signal.dtype == "int16",
            is_in_place=self._is_in_place,
            padding=is_padded and ("mirror" if given["reflects"] else "zeros"),
            factors=len(given["emphasis"]),
            power=given["power"],
            has_floor=bool(given["floor"]),
            has_bank=self._bank(kernel),
            **self._passes(kernel, plan),
        )
        kernel.lines.append(text)
        return kernel.finish(name, self.call.destination)

    def _normalized(self, values: Array, largest: float) -> tuple[Array, int]:
        """For integer arithmetic, splits off the power of two that brings `largest` to at most 1."""
        exponent = 0 if self._arithmetic.is_float else math.frexp(largest)[1]
        return values.astype(np.float64) / 2.0**exponent, exponent

    def _constant(self, kernel: KernelWriter, name: str, factors: Array) -> None:
        arithmetic = self._arithmetic
        kernel.pointer(
            name, View.constant(name, "fp32" if arithmetic.is_float else "int32", arithmetic.factors(factors))
        )

    def _passes(self, kernel: KernelWriter, plan: list[int]) -> dict[str, object]:
        calls, used = [], 0
        for radix, span in zip(plan, butterflies.spans(plan), strict=True):
            routine = kernel.routine(f"radix_{radix}", butterflies.one_pass(radix, self._arithmetic, is_last=span == 1))
            calls.append(f"{routine}(frame, size{f', {2 * span}, twiddles + {used}' if span > 1 else ''});")
            used += 2 * span * (radix - 1) * (span > 1)
        return {"passes": calls, "used_twiddles": used}

    def _bank(self, kernel: KernelWriter) -> bool:
        """Stores each band's weights from its first bin to its last, without the zeros around them."""
        if not (view := self.arguments.get("bank")):
            return False
        bank, exponent = self._normalized(view.values(), view.values().sum(1).max())
        bounds = [(own[0], own[-1] + 1) if len(own := np.flatnonzero(row)) else (0, 0) for row in bank]
        kernel.pointer("bounds", View.constant("bounds", _index_type(self._size), np.array(bounds)))
        self._constant(
            kernel, "bank", np.concatenate([*(row[slice(*own)] for row, own in zip(bank, bounds, strict=True)), [0]])
        )
        if not self._arithmetic.is_float:
            kernel.learned("bank_gain", exponent)
        return True


def _index_type(size: int) -> str:
    return "int16" if size < 1 << 15 else "int32"
