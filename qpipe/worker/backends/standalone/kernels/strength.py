"""Rewrites an expression into cheaper arithmetic, which the ranges of its values prove to give the same bits.

A RESCALE is a 64-bit product and shift in general. With one scale for all elements, it nearly always takes only a few
32-bit operators, and often no saturation.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qpipe.worker.backends.standalone import expressions
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise, Expression
from qpipe.worker.backends.standalone.kernels import elementwise
from qpipe.worker.backends.standalone.views import View

_INTEGERS = ("int8", "int16", "int32")


class _Range(NamedTuple):
    low: int
    high: int

    @classmethod
    def of(cls, dtype: str) -> "_Range":
        return cls(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))

    def within(self, other: "_Range") -> bool:
        return other.low <= self.low and self.high <= other.high

    @property
    def fits(self) -> bool:
        return self.within(_Range.of("int32"))

    def scaled(self, factor: int, term: int = 0, shift: int = 0) -> "_Range":
        return _Range(*sorted((end * factor + term) >> shift for end in self))


def reduced(root: Expression) -> Expression:
    return _Reducer().run(root)


class _Reducer:
    def __init__(self) -> None:
        self.ranges: dict[Expression, _Range] = {}

    def run(self, root: Expression) -> Expression:
        new: dict[Expression, Expression] = {}
        for node in expressions.nodes(root):
            if isinstance(node, Elementwise):
                new[node] = self._operator(replace(node, operands=tuple(new[x] for x in node.operands)))
            else:
                new[node] = replace(node, term=self.run(node.term)) if isinstance(node, Anchor) and node.term else node
        return new[root]

    def _range(self, node: Expression) -> _Range:
        if isinstance(node, View) and node.buffer.is_constant:
            return _Range(int(node.values().min()), int(node.values().max()))
        return self.ranges.get(node) or _Range.of(node.dtype)

    def _operator(self, node: Elementwise) -> Expression:
        if not all(x.dtype in _INTEGERS for x in (node, *node.operands)):
            return node
        first, *others = map(self._range, node.operands)
        match node.op:
            case "RESCALE":
                return self._rescale(node) or node
            case "CLAMP":
                return self._saturated(node, node.operands[0], _Range(*map(int, elementwise.clamp_bounds(node))))
            case "CAST":
                found = first
            case "ADD":
                found = _Range(first.low + others[0].low, first.high + others[0].high)
                if found.fits and (
                    fused := self._accumulated(*node.operands) or self._accumulated(*node.operands[::-1])
                ):
                    self.ranges[fused] = found
                    return fused
            case "SUB":
                found = _Range(first.low - others[0].high, first.high - others[0].low)
            case "MUL" if others[1] == (0, 0):
                products = [x * y for x in first for y in others[0]]
                found = _Range(min(products), max(products))
            case "TABLE" if node.table:
                found = self._range(node.table).scaled(128 if node.dtype == "int32" else 1)
            case _:
                return node
        if found.within(_Range.of(node.dtype)):
            self.ranges[node] = found
        return node

    def _new(self, like: Elementwise, op: str, found: _Range, value: Expression, *numbers: int) -> Elementwise:
        constants = (View.constant(op, "int32", np.array(number)) for number in numbers)
        self.ranges[node := Elementwise(op, "int32", (value, *constants), like.tensor)] = found
        return node

    def _accumulated(self, left: Expression, right: Expression) -> Elementwise | None:
        """Merges the sum of `x * factor + addend` and a rounded product into those two, as a residual add allows."""
        if not (isinstance(left, Elementwise) and isinstance(right, Elementwise)):
            return None
        if (left.op, right.op, len(right.operands)) != ("MULTIPLY_ADD", "ROUNDED_HIGH_WORD", 2):
            return None
        *product, addend = left.operands
        if not self._range(right).scaled(1, self._range(addend).low).fits or not isinstance(addend, View):
            return None
        return replace(left, operands=(*product, replace(right, operands=(*right.operands, addend))))

    def _saturated(self, like: Elementwise, value: Expression, bounds: _Range) -> Expression:
        """Gives a value the type of `like`, and checks only the bounds that it can pass."""
        if (own := self._range(value)).within(bounds) and value.dtype == like.dtype:
            return value
        found = _Range(*(min(max(end, bounds.low), bounds.high) for end in own))
        if isinstance(value, Elementwise) and value.op == "SATURATE":
            bounds, value = found, value.operands[0]
        op, attributes = (
            ("CAST", {"is_exact": True}) if self._range(value).within(bounds) else ("SATURATE", bounds._asdict())
        )
        self.ranges[node := Elementwise(op, like.dtype, (value,), like.tensor, attributes)] = found
        return node

    def _rescale(self, node: Elementwise) -> Expression | None:
        value, *constants = node.operands
        numbers = [int(x.scalar) for x in constants if isinstance(x, View) and x.scalar is not None]
        if len(numbers) < len(constants) or not elementwise.is_signed(node):
            return None
        multiplier, shift, input_zero, zero = numbers
        own, is_whole = self._range(value), multiplier % (1 << shift) == 0
        is_twice = elementwise.rounds_twice(node) and shift > 31 and not is_whole
        shift += is_twice  # for a value that is doubled
        factor = multiplier >> shift if is_whole else 2 if is_twice else 1 << max(32 - shift, 0)
        term = zero * is_whole - input_zero * factor
        lifted = own.scaled(factor, term)
        if not (own.scaled(factor).fits and lifted.fits and _Range(factor, factor).fits and _Range(term, term).fits):
            return None
        if factor != 1:
            value = self._new(node, "MULTIPLY_ADD", lifted, value, factor, term)
        elif term:
            value = self._new(node, "OFFSET", lifted, value, term)
        if not is_whole:
            # The low word of the product decides only the rounding, and only if all of the high word is kept.
            rest = max(shift - 32, 0)
            term = (2 * zero + 1) << rest - 1 if rest else zero
            high = lifted.scaled(multiplier, (term << 32) + (0 if rest else 1 << 31), 32)
            high = _Range(high.low - is_twice, high.high + is_twice)
            if not (high.fits and _Range(term, term).fits):
                return None
            op = "SIGNED_HIGH_WORD" if is_twice else "HIGH_WORD" if rest else "ROUNDED_HIGH_WORD"
            value = self._new(node, op, high, value, multiplier, *filter(None, [term]))
            if rest:
                value = self._new(node, "SHIFT_RIGHT", high.scaled(1, 0, rest), value, rest)
        return self._saturated(node, value, _Range.of(node.dtype))
