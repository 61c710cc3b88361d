"""Writes the micro-kernels of convolutions and linear layers, which multiply windows by a matrix of weights."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe.facts.lifetimes import aligned
from qpipe.worker.backends.standalone.kernels import writer
from qpipe.worker.backends.standalone.kernels.stage import CoreModel
from qpipe.worker.backends.standalone.kernels.windows import assembly, requantization
from qpipe.worker.backends.standalone.kernels.windows.layer import WindowLayer
from qpipe.worker.backends.standalone.kernels.windows.microkernel import Microkernel, as_words
from qpipe.worker.backends.standalone.kernels.windows.requantization import Requantization
from qpipe.worker.backends.standalone.kernels.writer import KernelWriter
from qpipe.worker.backends.tosa.graph import Array

_TILES = {
    "thumb1": ((1, 4),),
    "thumb2": ((3, 2), (1, 4)),
    "dsp": ((3, 2), (2, 2), (1, 4), (1, 2)),
    "mve": ((2, 4), (1, 8), (1, 4)),
}
"""The registers hold the sums of so many pixels and channels."""
_UNROLLED, _MOST_STRAIGHT = 4, 6
"""A loop takes the first so many blocks at a time. There is no loop for up to the second."""
_CALL_CYCLES = 12
_RESULT_CYCLES = 20
"""Without an extension, C finishes each result, in about so many cycles."""
_WIDENING = 1.5
"""Copying a value to the panel takes about so many cycles."""


def variants(layer: WindowLayer, core: CoreModel, *, shares: bool) -> list[Microkernel]:
    """Gives each tile, with the narrowest weights that hold the layer's, and paired ones where that is exact."""
    least, most = layer.weights.min(), layer.weights.max()
    bits = next((bits for bits in (2, 4) if -(1 << bits - 1) <= least and most < 1 << bits - 1), 8)
    may_pair = (core.isa, bits, layer.input_size) == ("dsp", 8, 1)
    formats = [(bits, True), (bits, False)] if may_pair else [(bits, False), (8, False)]
    tiles = ((Gemm(layer, core, *tile, *format, shares) for format in formats) for tile in _TILES[core.dialect])
    return list(filter(None, (next((x for x in each if x.is_exact), None) for each in tiles)))


@dataclass(frozen=True, eq=False)
class Gemm(Microkernel):
    bits: int
    is_paired: bool
    """Two channels' weights share a halfword, as 256 A + B. Only B has to be widened, and its sum is taken off A's."""
    shares: bool
    """Other calls have the same weights with other scales, as the steps of a GRU do, so those lie apart."""

    @property
    def has_panel(self) -> bool:
        """The DSP extension multiplies halfwords, so a tile's windows are widened once for all channels."""
        return self.core.isa == "dsp" and self.pixels > 1

    @property
    def block(self) -> int:
        """The innermost loop takes so many values of a window at a time."""
        return 16 // self.layer.input_size if self.core.isa == "mve" else 4

    @property
    def depth(self) -> int:
        """This is the size of a window, with the zero weights that fill its last block and its last word."""
        multiple = max(self.block, 16 // self.bits)
        return aligned(int(self.layer.weights[0].size), multiple)

    @property
    def panel_bytes(self) -> int:
        return 2 * self.pixels * self.depth * self.has_panel

    @property
    def overreads(self) -> bool:
        return bool(self.depth > self.layer.weights[0].size)

    @property
    def _gains(self) -> Array:
        """Each channel's sums are so many bits further left. For SXTB16, a narrow weight is at the top of a byte."""
        narrow = 8 - self.bits if self.core.isa == "dsp" else 0
        return np.array([0, 8] if self.is_paired else [narrow] * 2)[np.arange(self.channels) % 2]

    @functools.cached_property
    def _sums(self) -> Requantization:
        """Describes the sums of each group, as its products leave them."""
        assert self.layer.requantization
        return self.layer.requantization.of(self.groups).gained(self._gains)

    @functools.cached_property
    def requantization(self) -> Requantization:
        """To round twice, it first drops the gained bits, which would move the first rounding."""
        return super().requantization if self._sums.rounds_twice else self._sums

    @property
    def is_exact(self) -> bool:
        scale = self._sums
        if scale.keeps_sums and self.channels > 4:  # the lanes would be out of order
            return False
        if self.is_paired:
            weights, signs = self._paired
            if scale.keeps_sums:  # no multiplier would undo a negation
                return False
            if scale.rounds_twice and signs.min() < 0:  # a tie would go the wrong way
                return False
            peaks = np.maximum(-scale.least, scale.most)
            if not requantization.fits(peaks[:, ::2] + peaks[:, 1::2]) or weights.min() < -128 or weights.max() > 127:
                return False
        return requantization.fits(np.stack([scale.least, scale.most])) and self.requantization.fits

    @functools.cached_property
    def _matrix(self) -> Array:
        """The axes are the group, its channel, and the window by column, row and input channel."""
        rows = self.layer.weights.swapaxes(1, 2).reshape(self.layer.output_channels, -1).astype(np.int16)
        return np.pad(rows, ((0, 0), (0, self.depth - rows.shape[1])))[self.groups]

    @functools.cached_property
    def _paired(self) -> tuple[Array, Array]:
        """Gives the bytes of each 256 A + B, and each channel's sign. An A of -128 may fit only if it is negated."""
        weights, signs = self._matrix.copy(), np.ones(self.groups.shape, np.int16)
        borrows = weights[:, ::2] < 0
        signs[:, 1::2] = np.where((weights[:, 1::2] - borrows).min(2) < -128, -1, 1)
        weights *= signs[..., None]
        weights[:, 1::2] -= borrows
        return weights, signs

    @functools.cached_property
    def constants(self) -> dict[str, Array]:
        scale, count = self._sums, len(self.groups)
        weights, signs = self._paired if self.is_paired else (self._matrix, np.int64(1))
        bias = scale.bias * signs
        if self.is_paired:
            bias[:, 1::2] += bias[:, ::2]
        blocks, fields = weights.reshape(count, self.channels, -1, self.block).swapaxes(1, 2), 8 // self.bits
        if self.core.isa == "mve":
            # A vector's bytes have a field for each of some channels.
            by_field = blocks.reshape(count, -1, fields, self.block).swapaxes(2, 3)
        elif self.core.isa == "scalar":
            by_field = blocks.swapaxes(2, 3)
        else:
            # A pair of channels has two words of halfwords. Narrow weights put the second word into the first's bytes.
            pairs = blocks[..., self._lanes].reshape(count, -1, 2, 2, 2)
            by_field = pairs.transpose(0, 1, *{8: (3, 4, 2), 4: (4, 2, 3), 2: (2, 4, 3)}[self.bits])
        places = 8 - self.bits * np.arange(1, fields + 1, dtype=np.int16)
        packed = ((by_field.reshape(count, -1, fields) & (1 << self.bits) - 1) << places).sum(2)
        stream = self._records(bias, packed[:, :0] if self.shares else packed, scale.multipliers * signs)
        return {"weights": stream} | ({"matrix": as_words(packed)} if self.shares else {})

    @property
    def _lanes(self) -> list[int]:
        """SXTB16 widens the even bytes of a word, or the odd ones."""
        return [0, 2, 1, 3] if self.layer.input_size == 1 else [0, 1, 2, 3]

    def _tile(self, pixels: int) -> dict[str, Any]:
        blocks = self.depth // self.block
        loop = {"unrolled": _UNROLLED if blocks > _MOST_STRAIGHT else blocks, "loops": blocks > _MOST_STRAIGHT}
        skipped = -blocks % _UNROLLED if loop["loops"] else 0
        own = {"bits": self.bits, "is_paired": self.is_paired, "has_panel": self.has_panel, "block": self.block}
        if self.core.isa == "scalar":
            loop, skipped = {}, 0
        dropped = self._gains[:2].tolist() if self._sums.rounds_twice else [0, 0]
        return self._values(pixels=pixels, skipped=skipped, shares=self.shares, dropped=dropped, **loop, **own)

    def cycles(self, pixels: int) -> float:
        whole, rest = divmod(pixels, self.pixels)
        return whole * self._tile_cycles(self.pixels) + (self._tile_cycles(rest) if rest else 0)

    def _tile_cycles(self, pixels: int) -> float:
        costs, groups = self.core.costs, len(self.groups)
        code = self._assembly("gemm", self._tile(pixels))
        if self.core.isa == "scalar":
            products = assembly.estimate(code, {"1": self.depth / self.block}, costs)
            return _CALL_CYCLES + groups * (products + pixels * self.channels * _RESULT_CYCLES)
        trips = {"1": groups, "2": self.depth / self.block / _UNROLLED}
        widening = _WIDENING * pixels * self.depth * self.has_panel
        return _CALL_CYCLES + widening + assembly.estimate(code, trips, costs)

    def statements(self, kernel: KernelWriter, counts: Collection[int], steps: tuple[int, int]) -> str:
        kernel.parameters(depth=self.depth)
        sizes = {min(count, self.pixels) for count in counts} | {count % self.pixels for count in counts}
        routines = {x: self._routine(kernel, "gemm", self._tile(x)) for x in sorted(sizes - {0}, reverse=True)}
        return writer.render("windows/tiles.c", **self._tile(self.pixels), routines=routines)
