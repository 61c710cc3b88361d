"""Makes a TOSA graph round as TFLite's kernels do, for a model from a quantized .tflite file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import tosa_serializer as ts
from executorch.backends.arm._passes import FuseConsecutiveRescalesPass
from executorch.backends.arm.operators.op_tosa_rescale import RescaleVisitor
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from qpipe.worker.ir import graphs, integers

_SUMMAND_BITS = 20
"""TFLite and ExecuTorch both shift the codes of an addition so far left."""
_RESOLUTION = 2.0**-29


@contextmanager
def twice() -> Iterator[None]:
    """ExecuTorch writes every RESCALE as one that rounds once, and drops those between two additions."""
    build = RescaleVisitor._build_rescale  # private

    def with_mode(visitor: Any, **given: Any) -> None:
        if scale := _scale_after_sum(given["node"]):
            given["scale"] = [scale]
        elif given["input_node"].dtype != ts.DType.INT48:  # TFLite rounds those sums once
            given["rounding_mode"] = ts.RoundingMode.DOUBLE_ROUND
        build(visitor, **given)

    unfused = mock.patch.object(FuseConsecutiveRescalesPass, "call", lambda _, module: PassResult(module, False))
    with mock.patch.object(RescaleVisitor, "_build_rescale", with_mode), unfused:
        yield


def _scale_after_sum(rescale: Node) -> float | None:
    total = graphs.source(rescale)
    if not graphs.is_call(total, "ADD", "SUB"):
        return None
    operands: Any = total.args
    if not all(graphs.is_call(x, "RESCALE") and _is_8_bit(graphs.source(x)) for x in operands):
        return None
    (first, first_zero), (second, second_zero) = ((x.args[2][0], x.args[3]) for x in operands)
    arguments: Any = rescale.args
    if not _is_8_bit(rescale):  # TFLite has no such addition, so it is a part of another operator
        return float(arguments[2][0])
    sign = -1 if graphs.is_call(total, "SUB") else 1
    return scale_of_sum((first, sign * second, arguments[2][0]), (first_zero, second_zero, arguments[4]))


def scale_of_sum(scales: Sequence[float], zero_points: Sequence[int]) -> float | None:
    """Finds a scale with which an 8-bit addition that rounds once gives TFLite's code for every pair of codes.

    It takes the RESCALEs of the operands and of the sum. TFLite rounds each operand twice, which one RESCALE cannot do.
    That changes only sums that are very near a tie, so the slightest change of the scale nearly always makes up for it.
    """
    ours, theirs = (torch.zeros(256, 256, dtype=torch.int64) for _ in range(2))
    for axis in range(2):
        codes, factor = (torch.arange(-128, 128) - zero_points[axis]).unsqueeze(axis), abs(scales[axis])
        sign = 1 if scales[axis] > 0 else -1
        ours += sign * integers.rescaled(codes, factor, twice=True)
        theirs += sign * integers.rescaled(codes << _SUMMAND_BITS, factor / 2**_SUMMAND_BITS, twice=True)
    wanted = integers.rescaled(theirs, scale := scales[2], twice=True)
    counts = (abs(wanted + zero_points[2]) <= 128) & (ours != 0)
    ends = np.sort((wanted[counts, None].numpy() + np.array([-0.5, 0.5])) / ours[counts, None].numpy())
    least, most = ends[:, 0].max(initial=0) * (1 + _RESOLUTION), ends[:, 1].min(initial=2 * scale) * (1 - _RESOLUTION)
    return float(np.clip(scale, least, most)) if least < most else None


def _is_8_bit(node: Node) -> bool:
    return bool(graphs.value(node).dtype == torch.int8)


def average_codes(module: GraphModule) -> bool:
    """Takes the zero point out of each average pool, so that a tie goes away from the code 0."""
    for pool in graphs.calls(module, "avg_pool2d"):
        sides = [pool.meta.get(key, {}).get(0) for key in ("input_qparams", "output_qparams")]
        given = graphs.arguments(pool)
        counts_padding = given["count_include_pad"] and any(graphs.per_axis(given["padding"], 2))
        if all(sides) and sides[0] == sides[1] and not counts_padding:
            pool.meta["input_qparams"] = pool.meta["output_qparams"] = {0: sides[0]._replace(zp=0)}
    return False
