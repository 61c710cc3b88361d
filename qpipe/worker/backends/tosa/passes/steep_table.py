import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix, Repaired
from qpipe.worker.ir import eager, graphs, origins, qdq
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten

_EXPONENTS = {"reciprocal": -1.0, "rsqrt": -0.5, "sqrt": 0.5}
_CODES_PER_LINE = 128
_RATIO = 16
"""While the largest argument is at most so many times the smallest, the table is within 0.1% of the function."""
_THRESHOLD = (1 << 15) // _RATIO
_HEADROOM = 1.125
"""The line through the smallest argument starts above any result, and its start must not be clipped."""


class SteepTable(Fix):
    """Splits a 16-bit `rsqrt`, reciprocal or root into two or three, where its arguments differ greatly in size.

    A 16-bit lookup table joins 513 points with straight lines, which near zero are far from such a function. A
    LayerNorm or an RMSNorm then collapses for every token but the largest. For a power, `f(x) = f(min(x, t)) * f(max(x,
    t) / t)`, and each factor has a table for a narrow range. In a norm that is a few more operations for each token.
    """

    name = "steep-table"
    point = "converted"
    requires = ("tosa-delegate",)
    satisfies = "lowering-mismatch"
    before = ("choice-on-codes",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired | Declined]:
        fixed = graphs.constants(module)
        tables = [
            node for node in graphs.calls(module) if _exponent(node) and _is_wide_table(node) and node not in fixed
        ]
        for node, smallest in zip(tables, _smallest_codes(module, tables, context), strict=True):
            if smallest < 0:
                yield Declined(node, "its argument can be negative")
            elif smallest < _THRESHOLD:
                yield Repaired(node, "small arguments get a table of their own")
                build, source = Builder(node), graphs.source(node)
                largest = qdq.encoding(next(iter(node.users))).range[1]
                build.replace(_power(build, graphs.source(source), qdq.encoding(source), smallest, largest))


def _exponent(node: Node) -> float | None:
    """Gives the exponent of a power that is steep near zero."""
    exponent = node.args[1] if graphs.is_call(node, "pow") else _EXPONENTS.get(origins.op_name(node))
    return exponent if isinstance(exponent, int | float) and exponent < 1 else None


def _is_wide_table(node: Node) -> bool:
    around = [graphs.source(node), *node.users]
    return all(
        qdq.has_encoding(x) and qdq.encoding(x).dtype == torch.int16 and not qdq.encoding(x).zero_point for x in around
    )


def _smallest_codes(module: GraphModule, tables: list[Node], context: Context) -> list[int]:
    if not tables:
        return []
    arguments = eager.revealing(module, [graphs.source(graphs.source(node)) for node in tables])
    seen = ([int(x.min()) for x in codes] for codes in eager.run(arguments, context.samples()))
    return functools.reduce(lambda least, own: list(map(min, least, own)), seen)


def _power(
    build: Builder, codes: Node, encoding: Encoding, smallest: int, largest_result: float, steps: int = 1
) -> Node:
    """Builds the function of some codes, before its Q. The model's own codes are `steps` of these apart."""
    if smallest >= _THRESHOLD or steps >= _CODES_PER_LINE:
        return _table(build, build.dequantize(codes, encoding))
    power = _exponent(build.node)
    assert power

    relative = dataclasses.replace(encoding, scale=1 / _THRESHOLD)
    at_least_one = _call(build, aten.clamp.default, build.dequantize(codes, relative), 1.0)
    upper = _table(build, _rounded(build, at_least_one, relative))

    finer = dataclasses.replace(encoding, scale=encoding.scale / _RATIO)
    small = _call(build, aten.clamp.default, build.dequantize(codes, encoding), None, _THRESHOLD * encoding.scale)
    finer_codes = build.quantize(_rounded(build, small, encoding), finer)
    lower = _power(build, finer_codes, finer, smallest * _RATIO, largest_result, steps * _RATIO)

    def up_to(peak: float) -> Encoding:
        return dataclasses.replace(encoding, scale=peak / encoding.highest)

    lower_peak = finer.range[1] ** power if power > 0 else largest_result * _HEADROOM**-power
    factors = _rounded(build, lower, up_to(lower_peak)), _rounded(build, upper, up_to(max(1, _RATIO**power)))
    return _call(build, aten.mul.Tensor, *factors)


def _table(build: Builder, argument: Node) -> Node:
    return _call(build, build.node.target, argument, *build.node.args[1:])


def _call(build: Builder, target: Any, *arguments: Any) -> Node:
    """Builds a call with the quantizer's mark, without which the partitioner leaves it in float."""
    made = build(target, *arguments)
    made.meta["custom"] = dict(build.node.meta.get("custom", {}))
    return made


def _rounded(build: Builder, node: Node, encoding: Encoding) -> Node:
    return build.dequantize(build.quantize(node, encoding), encoding)
