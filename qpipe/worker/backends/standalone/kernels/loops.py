"""Writes the loops of a call, with its expression as their body."""

from collections.abc import Sequence

from qpipe.worker.backends.standalone import expressions, views
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise, Expression
from qpipe.worker.backends.standalone.kernels import anchors, elementwise
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelUse, KernelWriter
from qpipe.worker.backends.standalone.schedule import Call
from qpipe.worker.backends.standalone.views import View


def write(call: Call, name: str) -> KernelUse:
    return _Nest(call).write(name)


class _Nest:
    def __init__(self, call: Call) -> None:
        self.call, self.writer = call, KernelWriter()
        self.shape, anchor = call.destination.shape, expressions.anchor_of(call.value)
        if anchor and not anchor.term:
            self.counters = anchors.counters(len(self.shape))
        else:
            self.shape = views.coalesced(self.shape, [call.destination, *expressions.loads(call.value)])
            self.counters = ["i"] if len(self.shape) == 1 else [f"i{axis}" for axis in range(len(self.shape))]
        self.spelled: dict[Expression, str] = {}

    def write(self, name: str) -> KernelUse:
        writer, destination = self.writer, self._walked(self.call.destination)
        for counter, size in zip(self.counters, self.shape, strict=True):
            limit = writer.parameter(f"size_{counter}", size)
            writer.lines.append(f"for (int32_t {counter} = 0; {counter} < {limit}; ++{counter}) {{")
        if anchor := expressions.anchor_of(self.call.value):
            writer.lines.append(self._anchor(anchor))  # first, since its template has fixed names
        value = self._value(self.call.value, "input" if self.call.reads else "constant", writer.lines)
        if destination.is_dense and len(self.shape) > 1:
            writer.lines.append(f"*output++ = {value};")
        else:
            writer.lines.append(f"output[{writer.index('output', self.counters, destination.strides)}] = {value};")
        writer.lines += "}" * len(self.shape)
        return writer.finish(name, destination)

    def _walked(self, view: View) -> View:
        """Gives a view the shape of the loops. That of a term keeps its last axis."""
        walked = view.reshaped((*self.shape, *view.shape[len(self.call.destination.shape) :]))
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
            return self._load(node, name)
        if isinstance(node, Anchor):
            return "result"
        operands: Sequence[Expression] = node.operands
        return elementwise.spell(node, lambda at, name: self._operand(operands[at], name, lines), self.writer)

    def _load(self, view: View, name: str) -> str:
        if view.scalar is not None:
            variable = self.writer.parameter(name, view.scalar, view.dtype)
            return f"({C_TYPES[view.dtype]}){variable}" if view is self.call.value else variable
        walked, pointer = self._walked(view), self.writer.pointer(name, view)
        counters = [*self.counters, "k"][: len(walked.shape)]
        return f"{pointer}[{self.writer.index(pointer, counters, walked.strides)}]"

    def _anchor(self, anchor: Anchor) -> str:
        if not anchor.term:
            return anchors.indexing(anchor, self.writer)
        lines, length = list[str](), next(expressions.loads(anchor.term)).shape[-1]
        term = self._value(anchor.term, "input", lines)
        return anchors.reduction(anchor, length, lines, term, self.writer)
