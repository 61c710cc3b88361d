from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.backends.cortex_m.limits import TRANSPOSED, KernelCall
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class LongAxis(calls.LimitFix):
    """Splits a convolution along a very long axis into several, and joins their results.

    The C kernels count positions in 16 bits. A depthwise convolution goes wrong past 32,767 of them, which is under a
    second of sound at 48 kHz, and any other past 65,535. The pieces overlap by a window, so the result is exact.
    """

    name = "long-axis"
    after = ("row-tiling", "few-pixels")  # their calls have to keep within the limits too

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired | Declined]:
        for node, call in calls.needing(self.name, module, context):
            assert call.longest_axis
            axis = max((1, 2, 3), key=call.extent)
            if axis == 3 or not (count := _results_per_piece(call, axis, call.longest_axis)):
                yield Declined(node, "its channels or its window are too long, and only positions are split")
                continue
            build, length = Builder(node), graphs.shape(node)[axis]
            piece = _transposed_piece if call.name == TRANSPOSED else _piece
            pieces = [piece(build, call, axis, start, min(start + count, length)) for start in range(0, length, count)]
            yield Repaired(node, f"it runs in {len(pieces)} pieces, and its input and its result are each copied")
            build.replace(build(calls.aten.cat.default, pieces, axis))


def _geometry(call: KernelCall, axis: int) -> tuple[int, int]:
    """Gives the stride, and how many positions one window spans."""
    return call.options["stride"][axis - 1], (call.window[axis - 1] - 1) * call.options["dilation"][axis - 1] + 1


def _results_per_piece(call: KernelCall, axis: int, longest: int) -> int:
    stride, span = _geometry(call, axis)
    if call.name == TRANSPOSED:
        return max(0, longest - 2 * (span + 2 * stride))
    return max(0, (longest - span) // stride + 1)


def _piece(build: Builder, call: KernelCall, axis: int, start: int, stop: int) -> Node:
    """Builds some of a convolution's results. Its kernel cannot pad one end alone, so the piece comes padded."""
    (stride, span), amounts = _geometry(call, axis), padding.of(build.node)
    first, end = start * stride - amounts[axis - 1], (stop - 1) * stride + span - amounts[axis - 1]
    length = call.shapes["input"][axis]
    amounts[axis - 1], amounts[axis + 1] = max(0, -first), max(0, end - max(length, first))
    source = calls.cropped(build, call.options["input"], axis, min(first, length), end)
    return calls.again(build, input=calls.padded(build, source, call, amounts), padding=[0, 0])


def _transposed_piece(build: Builder, call: KernelCall, axis: int, start: int, stop: int) -> Node:
    (stride, span), amounts = _geometry(call, axis), list(call.options["padding"])
    start, stop = start + amounts[axis - 1], stop + amounts[axis - 1]
    first, amounts[axis - 1] = max(0, (start - span + 1) // stride), 0
    source = calls.cropped(build, call.options["input"], axis, first, stop // stride + 1)
    result = calls.again(build, input=source, padding=amounts)
    return calls.cropped(build, result, axis, start - first * stride, stop - first * stride)
