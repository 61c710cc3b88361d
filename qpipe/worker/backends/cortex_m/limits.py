"""Lists the calls that CMSIS-NN's C code takes and gets wrong. `isa-contract` refuses them, and fixes avoid them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from qpipe.facts.program import Instruction
from qpipe.targets.cortex_m import LONGEST_SOFTMAX

CONVOLUTION, DEPTHWISE, TRANSPOSED = (f"quantized_{kind}conv2d" for kind in ("", "depthwise_", "transpose_"))
_INT16_MAX, _UINT16_MAX = (1 << 15) - 1, (1 << 16) - 1
_MVE_LANES = 8
SOFTMAX_FRACTION_BITS = 26
"""The scaled differences from a row's maximum have so many."""


@dataclass(frozen=True)
class KernelCall:
    """Describes a kernel's call on one instruction set. A convolution's input and result are always NHWC here."""

    name: str
    isa: str
    shapes: Mapping[str, Sequence[int]]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, isa: str, shapes: Mapping[str, Sequence[int]], options: Mapping[str, Any]) -> Self:
        if name in (CONVOLUTION, DEPTHWISE, TRANSPOSED):
            shapes = {**shapes, **{key: [shapes[key][axis] for axis in (0, 2, 3, 1)] for key in ("input", "out")}}
        return cls(name.removesuffix("_nhwc"), isa, shapes, options)

    @classmethod
    def in_program(cls, instruction: Instruction, isa: str) -> Self:
        return cls.of(
            instruction.name,
            isa,
            {key: tensor.shape for key, tensor in instruction.tensors.items()},
            instruction.options,
        )

    @property
    def window(self) -> Sequence[int]:
        return self.shapes["weight"][1:3]

    @property
    def is_grouped(self) -> bool:
        return self.name == CONVOLUTION and self.shapes["input"][3] != self.shapes["weight"][3]

    @property
    def is_pointwise(self) -> bool:
        """Tells whether a convolution goes to the kernel for windows of one element."""
        is_single = max(*self.window, *self.options["dilation"]) == 1
        return is_single and not any(self.options["padding"][:2]) and not self.is_grouped

    @property
    def is_reversed(self) -> bool:
        """Tells whether a transposed convolution runs as an ordinary one over its input, spread out by the stride."""
        return self.name == TRANSPOSED and self.shapes["input"][3] > 16 and max(self.options["stride"]) <= 2

    @property
    def is_scattered(self) -> bool:
        """Tells whether a transposed convolution instead adds each input row into a rolling buffer of output rows."""
        return self.name == TRANSPOSED and not self.is_reversed

    @property
    def longest_axis(self) -> int | None:
        """Says how many positions its kernel can count."""
        if self.name == DEPTHWISE:
            return _INT16_MAX
        if self.is_reversed or (self.name == CONVOLUTION and not self.is_pointwise):
            return _UINT16_MAX
        return None

    def extent(self, axis: int) -> int:
        """Counts the positions that a convolution counts along one axis, padding included."""
        source, result = self.shapes["input"][axis], self.shapes["out"][axis]
        if axis == 3:
            return max(source, result)
        stride = self.options["stride"][axis - 1]
        if self.name == TRANSPOSED:
            return int(max(source * stride, result))
        return int(max(source, (result - 1) * stride + 1))

    @property
    def swaps_matrices(self) -> bool:
        """Tells whether a transpose goes to the kernel that swaps the last two axes, whatever order it is given."""
        if self.name != "transpose":
            return False
        order = list(self.options["perm"])
        return len(order) == 2 or (self.isa == "mve" and len(order) == 4 and order[:2] == [0, 1])


@dataclass(frozen=True)
class KernelLimit:
    problem: str
    why: str
    fix: str | None
    """There is none where ExecuTorch 1.6 makes no such call."""
    is_broken_by: Callable[[KernelCall], bool]
    mended_in: tuple[int, int, int] | None = None
    """This release of CMSIS-NN gets it right. Such a call is not refused, and its program requires that release."""


def _broadcasts_over_a_plane(call: KernelCall) -> bool:
    if call.name not in ("minimum", "maximum"):
        return False
    first, second = ([1, 1, 1, *call.shapes[key]][-3:] for key in ("self", "other"))
    return any(a[0] > 1 and a[1:] == [1, 1] and b[1] > 1 for a, b in ((first, second), (second, first)))


def _writes_rows_past_its_end(call: KernelCall) -> bool:
    return call.is_scattered and bool(call.options["padding"][0] > call.window[0] - call.options["stride"][0])


def _misplaces_rows(call: KernelCall) -> bool:
    return call.is_scattered and bool(call.options["padding"][0] % call.options["stride"][0])


def _crops_a_whole_window(call: KernelCall) -> bool:
    return call.is_reversed and any(map(int.__ge__, call.options["padding"], call.window))


def _has_a_long_axis(call: KernelCall) -> bool:
    return bool(call.longest_axis and max(map(call.extent, (1, 2, 3))) > call.longest_axis)


def _swaps_a_wide_matrix(call: KernelCall) -> bool:
    if not call.swaps_matrices:
        return False
    rows, columns = call.shapes["input"][-2:]
    furthest_lane = (min(rows, _MVE_LANES) - 1) * columns if call.isa == "mve" else 0
    return max(rows, columns, furthest_lane) > _UINT16_MAX


def _swaps_unasked(call: KernelCall) -> bool:
    order = list(call.options.get("perm", ()))
    return call.swaps_matrices and order == sorted(order) and min(call.shapes["input"][-2:]) > 1


def _is_grouped_without_bias(call: KernelCall) -> bool:
    return call.is_grouped and "bias" not in call.shapes


def _pads_more_than_a_window(call: KernelCall) -> bool:
    if call.name != DEPTHWISE or call.isa != "dsp":
        return False
    is_optimized = call.options["depth_multiplier"] == max(call.options["dilation"]) == 1
    return bool(is_optimized and max(call.options["padding"][::2]) > call.window[0])


def _sums_too_much(call: KernelCall) -> bool:
    return call.name == "softmax" and call.shapes["input"][-1] > LONGEST_SOFTMAX


def _misfits_its_row(call: KernelCall) -> bool:
    if call.name not in (CONVOLUTION, DEPTHWISE) or call.isa != "mve":
        return False
    (_, height, width, channels), (window_height, window) = call.shapes["input"], call.window
    stride, (padding_height, padding) = call.options["stride"][-1], call.options["padding"][:2]
    # A depthwise convolution of one channel is handed to the ordinary one.
    is_ordinary = channels == 1 < call.shapes["weight"][3] if call.name == DEPTHWISE else not call.is_grouped
    is_one_row = height == window_height == call.options["dilation"][-1] == 1 and stride * channels % 4 == 0
    if not (is_ordinary and is_one_row) or call.is_pointwise:
        return False
    fits = stride == 1 or ((width + 2 * padding - window) % stride == 0 and padding <= 1)
    return padding_height > 0 or not fits


LIMITS = (
    KernelLimit(
        "broadcasts one value for each channel over a plane",
        "the C kernel skips every other value of that operand",
        "extremum-broadcast",
        _broadcasts_over_a_plane,
    ),
    KernelLimit(
        "has more padding in height than its window less its stride",
        "the C kernel writes past its output, into other tensors",
        "transposed-padding",
        _writes_rows_past_its_end,
    ),
    KernelLimit(
        "has padding in height that is no multiple of its stride",
        "the C kernel puts its rows in the wrong places",
        "transposed-padding",
        _misplaces_rows,
        mended_in=(8, 0, 0),
    ),
    KernelLimit(
        "has padding of a whole window or more",
        "the C kernel turns that into a negative padding, which it takes as a huge one",
        "transposed-padding",
        _crops_a_whole_window,
    ),
    KernelLimit(
        "has too long an axis",
        f"the C kernel counts in 16 bits: to {_INT16_MAX:,} if it is depthwise, and else to {_UINT16_MAX:,}",
        "long-axis",
        _has_a_long_axis,
    ),
    KernelLimit(
        "swaps the axes of too large a matrix",
        f"the C kernel's offsets have 16 bits, which on MVE is {_UINT16_MAX // (_MVE_LANES - 1):,} columns",
        "matrix-transpose",
        _swaps_a_wide_matrix,
    ),
    KernelLimit(
        "keeps the order of its axes", "the C kernel swaps the last two anyway", "matrix-transpose", _swaps_unasked
    ),
    KernelLimit(
        "has groups and no bias",
        "after the first group, the C kernel reads a bias from just past address 0",
        None,
        _is_grouped_without_bias,
    ),
    KernelLimit(
        "has more padding than its window is high",
        "the DSP kernel writes past its scratch buffer, into other tensors",
        "depthwise-padding",
        _pads_more_than_a_window,
    ),
    KernelLimit(
        "is strided or padded over a single row",
        "the MVE kernel for one row fails or miscomputes its ends",
        "row-convolution",
        _misfits_its_row,
    ),
    KernelLimit(
        f"has rows of more than {LONGEST_SOFTMAX} elements",
        "where a row is nearly flat, the C kernel shifts by 32 bits or more, and its sum may overflow",
        "long-softmax",
        _sums_too_much,
    ),
)


def broken_limits(call: KernelCall) -> list[KernelLimit]:
    return [limit for limit in LIMITS if limit.is_broken_by(call)]
