"""Writes the general kernel of any call: a nest of loops, with the call's expression as their body."""

import functools
import math
from collections.abc import Mapping, Sequence

from qpipe.worker.backends.standalone import expressions, views
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise, Expression
from qpipe.worker.backends.standalone.kernels import anchors, elementwise, strength, vectors
from qpipe.worker.backends.standalone.kernels.stage import KernelStage, RowAccess
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelUse, KernelWriter
from qpipe.worker.backends.standalone.views import Buffer, View

_NODE_CYCLES, _PRODUCT_CYCLES = 3, 10
"""These are rough. They only have to show that any other stage is faster, and what share of a chain this one is."""


class LoopStage(KernelStage):
    @functools.cached_property
    def row_access(self) -> RowAccess | None:
        """An integer expression runs by rows if each load is in step with the result, or the same for every row."""
        value, result = self.call.value, self.call.destination
        axes = [axis for axis, size in enumerate(result.shape) if size > 1]
        has_floats = any(node.dtype == "fp32" for node in expressions.nodes(value))
        if expressions.anchor_of(value) or has_floats or len(axes) < 2 or not result.is_whole:
            return None
        walked = {view.buffer for view in expressions.loads(value) if view.strides[axes[0]]}
        if any(buffer.is_constant or not self.call.is_in_step(buffer) for buffer in walked):
            return None
        rows = result.shape[axes[0]]
        return RowAccess(rows, {x: x.bytes // rows for x in (*walked, result.buffer)}, is_narrow=len(axes) == 2)

    @property
    def leads(self) -> Mapping[Buffer, int]:
        return {buffer: 0 for buffer in self.call.reads if self.call.may_overwrite(buffer)}

    @property
    def follows(self) -> bool:
        return True

    def cycles(self, rows_at_once: int | None = None) -> float:
        each = _NODE_CYCLES * (len(self.call.operations) + 1)
        if anchor := expressions.anchor_of(self.call.value):
            each += _PRODUCT_CYCLES * anchors.terms(anchor)
        return each * math.prod(self.call.destination.shape)

    def write(self, name: str, *, by_rows: bool) -> KernelUse:
        rows = self.row_access.rows if by_rows and self.row_access else None
        return _Nest(strength.reduced(self.call.value), self.call.destination, self.core.isa).write(name, rows)


class _Nest:
    def __init__(self, value: Expression, destination: View, isa: str) -> None:
        self.value, self.destination, self.isa, self.writer = value, destination, isa, KernelWriter()
        self.shape, anchor = destination.shape, expressions.anchor_of(value)
        if anchor and not anchor.term:
            self.counters = anchors.counters(len(self.shape))
        else:
            self.shape = views.coalesced(self.shape, [destination, *self._varying(value)])
            self.counters = ["i"] if len(self.shape) == 1 else [f"i{axis}" for axis in range(len(self.shape))]
        self.spelled: dict[Expression, str] = {}

    @staticmethod
    def _varying(value: Expression) -> list[View]:
        return [view for view in expressions.loads(value) if view.scalar is None]

    def write(self, name: str, rows: int | None) -> KernelUse:
        """With `rows`, the kernel takes only some of so many."""
        writer, destination = self.writer, self._walked(self.destination)
        sizes = [self.shape[0] // (rows or 1), *self.shape[1:]]
        limits = [writer.parameter(f"size_{counter}", size) for counter, size in zip(self.counters, sizes, strict=True)]
        if rows:
            writer.take_rows()
            limits[0] = f"(end - first) * {limits[0]}"
        *outer, (counter, limit) = zip(self.counters, limits, strict=True)
        has_vectors = self.isa == "mve" and self._suits_vectors(destination)
        is_in_order = destination.is_dense and outer and not has_vectors
        result = "*output++" if is_in_order else f"output[{writer.index('output', self.counters, destination.strides)}]"
        inner = [f"for ({'' if has_vectors else f'int32_t {counter} = 0'}; {counter} < {limit}; ++{counter}) {{"]
        inner += *self._body(result), "}"
        if has_vectors:
            # The scalar loop takes the rest, or all if the compiler has no MVE.
            loop = vectors.VectorLoop(writer, self.spelled.__getitem__, self._is_dense).storing(
                self.value, result, limit
            )
            rest = [f"{counter} = {limit} & -{vectors.LANES};", "#endif", *inner]
            loop += rest if sizes[-1] % vectors.LANES else ["#else", *inner, "#endif"]
            inner = [f"int32_t {counter} = 0;", "#if HAS_MVE", *loop]
        writer.lines += (
            *(f"for (int32_t {x} = 0; {x} < {end}; ++{x}) {{" for x, end in outer),
            *inner,
            *"}" * len(outer),
        )
        return writer.finish(name, destination)

    def _body(self, result: str) -> list[str]:
        anchor = expressions.anchor_of(self.value)
        lines = [self._anchor(anchor)] if anchor else []  # first, since its template has fixed names
        is_number = isinstance(self.value, View) and self.value.scalar is not None
        value = self._value(self.value, "constant" if is_number else "input", lines)
        return [*lines, f"{result} = {f'({C_TYPES[self.value.dtype]})' if is_number else ''}{value};"]

    def _suits_vectors(self, destination: View) -> bool:
        if self.shape[-1] < 2 * vectors.LANES or destination.strides[-1] != 1 or not vectors.can_spell(self.value):
            return False
        return all(self._walked(view).strides[-1] in (0, 1) for view in self._varying(self.value))

    def _is_dense(self, view: View) -> bool:
        return view.scalar is None and self._walked(view).strides[-1] == 1

    def _walked(self, view: View) -> View:
        """Gives a view the shape of the loops. That of a term keeps its last axis."""
        walked = view.reshaped((*self.shape, *view.shape[len(self.destination.shape) :]))
        assert walked
        return walked

    def _operand(self, node: Expression, name: str, lines: list[str]) -> str:
        """Spells a value so that it can be used again, by adding a line that computes it if need be."""
        if not isinstance(node, Elementwise):
            return self._value(node, name, lines)
        if node not in self.spelled:
            text = self._value(node, name, lines)
            self.spelled[node] = self.writer.name({"BIAS": "sum", "RESCALE": "scaled"}.get(node.op, "value"))
            lines.append(f"const {C_TYPES[node.dtype]} {self.spelled[node]} = {text};")
        return self.spelled[node]

    def _value(self, node: Expression, name: str, lines: list[str]) -> str:
        if isinstance(node, View):
            if node not in self.spelled:
                self.spelled[node] = self._load(node, name)
            return self.spelled[node]
        if isinstance(node, Anchor):
            return "result"
        operands: Sequence[Expression] = node.operands
        return elementwise.spell(node, lambda at, name: self._operand(operands[at], name, lines), self.writer)

    def _load(self, view: View, name: str, counters: Sequence[str] = ("k",)) -> str:
        if view.scalar is not None:
            return self.writer.learned(name, view.scalar, view.dtype)
        walked, pointer = self._walked(view), self.writer.pointer(name, view)
        counters = [*self.counters, *counters][: len(walked.shape)]
        return f"{pointer}[{self.writer.index(pointer, counters, walked.strides[: len(counters)])}]"

    def _anchor(self, anchor: Anchor) -> str:
        if not anchor.term:
            return anchors.indexing(anchor, self.writer)
        lines, length = list[str](), anchors.terms(anchor)
        if self.isa != "scalar" and (factors := anchors.dense_factors(anchor)):
            rows = [f"&{self._load(view, name, ())}" for view, name in zip(factors, ("left", "right"), strict=True)]
            return anchors.dot_product(anchor, rows, self.writer)
        term = self._value(anchor.term, "input", lines)
        return anchors.reduction(anchor, length, lines, term, self.writer)
