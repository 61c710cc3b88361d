"""Turns a TOSA graph into a sequence of calls, each of which fills a buffer or a part of one."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from qpipe.worker.backends.standalone import expressions, folding, fusion
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise, Expression
from qpipe.worker.backends.standalone.kernels.elementwise import ELEMENTWISE
from qpipe.worker.backends.standalone.views import Buffer, View
from qpipe.worker.backends.tosa.graph import Block, Operator

_MOST_OPERATORS = 24
"""A larger expression is stored, since each view of it is a copy of its nodes."""
_FEWEST_TO_TRANSPOSE = 8
"""From so many rows and terms on, it pays to copy an integer matrix so that the terms of a sum lie side by side."""


@dataclass(frozen=True)
class Call:
    value: Expression
    destination: View
    tensor: str
    """The destination's buffer holds this tensor of the graph."""
    completes: bool = True
    """After it, the buffer holds all of the tensor, in the graph's own order."""
    further: tuple[View, ...] = ()
    """An NPU writes these too."""
    consumed: frozenset[Buffer] = frozenset()
    """Nothing needs these operands after it."""

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in (self.destination, *self.further)]

    @property
    def operations(self) -> list[Elementwise | Anchor]:
        return list(expressions.operations(self.value))

    @property
    def reads(self) -> list[Buffer]:
        views = *expressions.loads(self.value), *expressions.lookups(self.value)
        return list(dict.fromkeys(view.buffer for view in views if not view.buffer.is_constant))

    def is_in_step(self, buffer: Buffer) -> bool:
        """Tells whether it reads each element of a buffer only just before it writes the same element of its result."""
        own = [view for view in expressions.loads(self.value) if view.buffer is buffer]
        is_looked_up = any(view.buffer is buffer for view in expressions.lookups(self.value))
        return not is_looked_up and all(view.is_whole and view.shape == self.destination.shape for view in own)

    def may_overwrite(self, buffer: Buffer) -> bool:
        result = self.destination
        # C lets only a character type share memory with another type.
        may_alias = result.dtype == buffer.dtype or result.buffer.element_bytes == 1
        return may_alias and result.is_whole and self.is_in_step(buffer)


@dataclass
class Schedule:
    inputs: list[Buffer]
    calls: list[Call] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    """Each is a buffer of its own, unless the graph's output is one of its inputs."""


def schedule(block: Block, state: int = 0) -> Schedule:
    """The last `state` inputs and outputs are the old and the new values of state."""
    result = _Scheduler(block).run()
    for old, new in list(zip(result.inputs[::-1], result.outputs[::-1], strict=False))[:state]:
        _copy_early(result.calls, old, new)
    needed = {*result.inputs, *result.outputs}
    for at, call in reversed(list(enumerate(result.calls))):
        result.calls[at] = replace(call, consumed=frozenset(call.reads) - needed)
        needed.update(call.reads)
    return result


def _copy_early(calls: list[Call], old: Buffer, new: Buffer) -> None:
    """Copies the new value of state as soon as the old one has been read, so that its source can die sooner."""
    writers = [at for at, call in enumerate(calls) if new in call.writes]
    if len(writers) == 1 and isinstance(source := calls[writers[0]].value, View):
        earlier = (at for at, x in enumerate(calls[: writers[0]]) if old in x.reads or source.buffer in x.writes)
        calls.insert(max(earlier, default=-1) + 1, calls.pop(writers[0]))


class _Scheduler:
    def __init__(self, block: Block) -> None:
        self.known, self.block = block.tensors, folding.folded(block)
        self.result = Schedule([self._buffer(name) for name in block.inputs])
        self.values: dict[str, Expression] = {x.name: View.of(x) for x in self.result.inputs}

    def run(self) -> Schedule:
        stored = fusion.stored_tensors(self.block)
        for operator in self.block.computations:
            if operator.op == fusion.NPU:
                self._call_npu(operator)
                continue
            self.values[operator.output] = value = self._expression(operator)
            is_large = len(list(expressions.operations(value))) > _MOST_OPERATORS and not expressions.anchor_of(value)
            if operator.output in stored or is_large or self._ends_a_layer(operator):
                self._view(operator.output)
        for name in self.block.outputs:
            self.result.outputs.append(self._output(name))
        return self.result

    def _call_npu(self, operator: Operator) -> None:
        views = ((name, self._view(name)) for name in operator.inputs)
        operands = tuple(x if x.is_whole and not x.buffer.is_constant else self._store(name) for name, x in views)
        first, *further = results = [View.of(self._buffer(name)) for name in operator.outputs]
        self.result.calls.append(
            Call(Anchor(operator, first.dtype, operands), first, operator.output, True, tuple(further))
        )
        self.values.update(zip(operator.outputs, results, strict=True))

    def _ends_a_layer(self, operator: Operator) -> bool:
        """The constants of one integer add or product fit in registers, and those of two do not."""
        name, block = operator.output, self.block
        if operator.op not in ELEMENTWISE or not block.holds_codes(name):
            return False
        is_widened = any(x.op == "RESCALE" and not block.holds_codes(x.output) for x in block.readers(name))
        return is_widened and any(x.op in ("ADD", "SUB", "MUL") for x in expressions.operations(self.values[name]))

    def _buffer(self, name: str) -> Buffer:
        return Buffer(name, self.block.tensors[name].dtype, self._shape(name))

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.block.tensors[name].shape

    def _value(self, name: str) -> Expression:
        if name not in self.values:
            self.values[name] = View.constant(name, self.block.tensors[name].dtype, self.block.array(name))
        return self.values[name]

    def _store(self, name: str) -> View:
        value, buffer = self._value(name), self._buffer(name)
        if (
            buffer.dtype == "int48"
            and name not in self.block.outputs
            and fusion.has_narrow_sums(self.block, self.block.producers[name])
        ):
            value = Elementwise("CAST", "int32", (value,), name)
        destination = View.of(Buffer(name, value.dtype if buffer.dtype == "int48" else buffer.dtype, buffer.shape))
        self.result.calls.append(
            Call(value, destination, name, name in self.known and destination.dtype == buffer.dtype)
        )
        self.values[name] = destination
        return destination

    def _view(self, name: str) -> View:
        return value if isinstance(value := self._value(name), View) else self._store(name)

    def _dense(self, name: str) -> View:
        if (view := self._view(name)).is_dense:
            return view
        return View.constant(name, view.dtype, view.values()) if view.buffer.is_constant else self._store(name)

    def _output(self, name: str) -> Buffer:
        view = self._view(name)
        is_taken = view.buffer.is_constant or view.buffer in (*self.result.inputs, *self.result.outputs)
        return (
            view.buffer if name in self.block.inputs or (view.is_whole and not is_taken) else self._store(name).buffer
        )

    def _moved(self, name: str, change: Callable[[View], View | None]) -> Expression:
        """Applies a change of view to a tensor, which is stored first if that takes more than strides."""
        moved = expressions.viewed(self._value(name), change) or change(self._view(name)) or change(self._dense(name))
        assert moved
        return moved

    def _broadcast(self, name: str, shape: Sequence[int]) -> Expression:
        if self._shape(name) == tuple(shape):
            return self._value(name)
        if math.prod(self._shape(name)) == math.prod(shape):  # Arm's passes mix up the ranks of scalars
            return self._moved(name, lambda view: view.reshaped(shape))
        return self._moved(name, lambda view: view.broadcast(shape))

    def _expression(self, operator: Operator) -> Expression:
        source, attributes, shape = operator.inputs[0], operator.attributes, self._shape(operator.output)
        match operator.op:
            case "IDENTITY" | "RESHAPE":
                return self._moved(source, lambda view: view.reshaped(shape))
            case "TRANSPOSE":
                return self._moved(source, lambda view: view.transposed(attributes["perms"]))
            case "REVERSE":
                return self._moved(source, lambda view: view.reversed(attributes["axis"]))
            case "SLICE":
                return self._moved(source, lambda view: view.sliced(self.block.values(operator.inputs[1]), shape))
            case "TILE":
                return self._tile(operator)
            case "CONCAT":
                return self._concat(operator)
            case "PAD":
                return self._pad(operator)
            case "MATMUL":
                return self._matrix_product(operator)
            case "CONV2D" | "CONV3D" | "DEPTHWISE_CONV2D" | "TRANSPOSE_CONV2D":
                return self._convolution(operator)
            case op if op in fusion.REDUCTIONS:
                return self._reduction(operator)
            case op if op in ELEMENTWISE:
                return self._elementwise(operator)
        return Anchor(operator, self._dtype(operator), tuple(map(self._dense, operator.inputs)))

    def _dtype(self, operator: Operator) -> str:
        return self.block.tensors[operator.output].dtype

    def _elementwise(self, operator: Operator) -> Elementwise:
        names, table = operator.inputs, None
        if operator.op == "TABLE":
            names, table = names[:1], self._dense(names[1])
        operands = tuple(self._broadcast(name, self._shape(operator.output)) for name in names)
        return Elementwise(operator.op, self._dtype(operator), operands, operator.output, operator.attributes, table)

    def _reduction(self, operator: Operator) -> Anchor:
        (source,), axis, shape = operator.inputs, operator.attributes["axis"], self._shape(operator.output)
        order = [*(other for other in range(len(self._shape(source))) if other != axis), axis]
        term = self._moved(source, lambda view: view.transposed(order).reshaped((*shape, view.shape[axis])))
        return Anchor(operator, self._dtype(operator), term=term)

    def _convolution(self, operator: Operator) -> Elementwise:
        source, weights, bias, *zero_points = operator.inputs
        shape, dtype = self._shape(operator.output), self._dtype(operator)
        is_pointwise = (operator.op, dtype) == ("CONV2D", "fp32") and self._shape(weights)[1:3] == (1, 1)
        if is_pointwise and self._shape(source)[:3] == shape[:3] and not any(operator.attributes["pad"]):
            matrix = self._view(weights).transposed([1, 2, 0, 3])
            sums = self._products(operator, _unsqueezed(self._view(source), 3), matrix)
        else:
            sums = Anchor(operator, dtype, tuple(map(self._dense, (source, weights, *zero_points))))
        return Elementwise("BIAS", dtype, (sums, self._view(bias).broadcast(shape)), operator.output)

    def _matrix_product(self, operator: Operator) -> Anchor:
        left, columns = self._view(operator.inputs[0]), self._view(operator.inputs[1]).transposed([0, 2, 1])
        if self._dtype(operator) != "fp32" and min(left.shape[1:]) >= _FEWEST_TO_TRANSPOSE:
            left = left if left.strides[2] == 1 else self._dense(operator.inputs[0])
            if columns.strides[2] != 1 and not columns.buffer.is_constant:
                dense = View.of(Buffer(f"{operator.output}_columns", columns.dtype, columns.shape))
                self.result.calls.append(Call(columns, dense, operator.inputs[1], completes=False))
                columns = dense
        return self._products(operator, _unsqueezed(left, 2), _unsqueezed(columns, 1))

    def _products(self, operator: Operator, left: View, right: View) -> Anchor:
        """Sums the products of two views along their last axis."""
        shape, dtype = (*self._shape(operator.output), left.shape[-1]), self._dtype(operator)
        operands = tuple(x.broadcast(shape) for x in (left, right, *map(self._view, operator.inputs[-2:])))
        return Anchor(operator, dtype, term=Elementwise("PRODUCT", dtype, operands, operator.output))

    def _tile(self, operator: Operator) -> View:
        source, shape = self._view(operator.inputs[0]), self._shape(operator.output)
        spaced = source.reshaped([size for own in source.shape for size in (1, own)])
        assert spaced
        multiples = self.block.values(operator.inputs[1])
        repeated = spaced.broadcast(list(itertools.chain(*zip(multiples, source.shape, strict=True))))
        if view := repeated.reshaped(shape):
            return view
        whole = View.of(self._buffer(operator.output))
        destination = whole.reshaped(repeated.shape)
        assert destination
        self.result.calls.append(Call(repeated, destination, operator.output))
        return whole

    def _concat(self, operator: Operator) -> View:
        whole, axis = View.of(self._buffer(operator.output)), operator.attributes["axis"]
        start = [0] * len(whole.shape)
        for number, name in enumerate(operator.inputs, 1):
            piece = whole.sliced(start, self._shape(name))
            self.result.calls.append(Call(self._value(name), piece, operator.output, number == len(operator.inputs)))
            start[axis] += piece.shape[axis]
        return whole

    def _pad(self, operator: Operator) -> View:
        (source, padding, filling), whole = operator.inputs, View.of(self._buffer(operator.output))
        inner = whole.sliced(self.block.values(padding)[::2], self._shape(source))
        if math.prod(inner.shape) < math.prod(whole.shape):
            self.result.calls.append(Call(self._broadcast(filling, whole.shape), whole, operator.output, False))
        self.result.calls.append(Call(self._value(source), inner, operator.output))
        return whole


def _unsqueezed(view: View, axis: int) -> View:
    result = view.reshaped((*view.shape[:axis], 1, *view.shape[axis:]))
    assert result
    return result
