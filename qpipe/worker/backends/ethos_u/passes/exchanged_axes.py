from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from qpipe.fixes import Context
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import SHAPE, Block, Operator
from qpipe.worker.backends.tosa.rewriting import TosaModule, TosaPass, array

T = TypeVar("T")
_EXCHANGE = 0, 2, 1, 3
_WEIGHT_ORDERS = {"CONV2D": _EXCHANGE, "DEPTHWISE_CONV2D": (1, 0, 2, 3)}
_WINDOWS = (*_WEIGHT_ORDERS, "AVG_POOL2D", "MAX_POOL2D")
_FOLLOWERS = ("RESCALE", "CLAMP", "TABLE", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SLICE", "PAD", "CONCAT")


class ExchangedAxes(TosaPass):
    """Exchanges height and width in all convolutions and pools, and in what lies between them.

    The NPU works in blocks of a fixed width and height, so a narrow image wastes more of them one way round than the
    other. And Vela saves RAM by running layers a few rows at a time, which needs an image with many rows.
    """

    name = "exchanged-axes"
    targets = ("ethos-u",)
    searched = True

    def apply(self, module: TosaModule, context: Context) -> Iterator[str]:
        block = module.block
        windows = [x for x in block.computations if _slides(block, x)]
        if any(len(set(block.tensors[x.inputs[0]].shape[1:3])) > 1 for x in windows):
            module.block = _Exchange(block).result()
            yield windows[0].output


def _slides(block: Block, operator: Operator) -> bool:
    return operator.op in _WINDOWS and all(map(block.is_constant, operator.inputs[1:]))


def _exchanged(values: Sequence[T]) -> list[T]:
    return [values[axis] for axis in _EXCHANGE]


class _Exchange:
    """Copies a block. A tensor is turned where one kind of operator first needs the result of the other kind."""

    def __init__(self, block: Block) -> None:
        self.block, self.build = block, TosaBuilder(block, "")
        self.turned: dict[str, str] = {}
        self.only_turned: set[str] = set()

    def result(self) -> Block:
        for operator in self.block.operators:
            follows = operator.op in _FOLLOWERS and any(name in self.only_turned for name in operator.inputs)
            if follows or _slides(self.block, operator):
                self._add_turned(operator)
            else:
                self._restore(operator.inputs)
                self.build.operators.append(operator)
        self._restore(self.block.outputs)
        whole = replace(self.block, operators=tuple(self.build.operators), tensors=self.build.tensors)
        return replace(whole.giving([*whole.outputs, *whole.inputs]), outputs=whole.outputs)

    def _add_turned(self, operator: Operator) -> None:
        build, changes = self.build, dict(operator.attributes)
        build.stem = operator.output
        operands = [self._operand(operator, position) for position in range(len(operator.inputs))]
        changes |= {key: changes[key][::-1] for key in ("kernel", "stride", "dilation") if key in changes}
        if "pad" in changes:
            changes["pad"] = [*changes["pad"][2:], *changes["pad"][:2]]
        if "axis" in changes:
            changes["axis"] = _EXCHANGE[changes["axis"]]
        self.turned[operator.output] = build.again(
            operator, operands, _exchanged(build.shape(operator.output)), **changes
        )
        self.only_turned.add(operator.output)

    def _operand(self, operator: Operator, position: int) -> str:
        build, name = self.build, operator.inputs[position]
        if build.dtype(name) == SHAPE:  # for each axis a start, a size, or two amounts of padding
            return build.constant(array(build, name).reshape(4, -1)[list(_EXCHANGE)].ravel(), SHAPE)
        if len(build.shape(name)) != 4:
            return name
        if self.block.is_constant(name):
            order = _WEIGHT_ORDERS.get(operator.op, _EXCHANGE) if position else _EXCHANGE
            return build.constant(array(build, name).transpose(order), build.dtype(name))
        if name not in self.turned:
            self.turned[name] = self._turn(name)
        return self.turned[name]

    def _turn(self, name: str) -> str:
        shape = self.build.shape(name)
        return self.build.reshape(name, _exchanged(shape)) if 1 in shape[1:3] else self.build.transpose(name, _EXCHANGE)

    def _restore(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.only_turned:
                self.only_turned.remove(name)
                self.build.stem = name
                self._turn(self.turned[name])
                self.build.operators[-1] = replace(self.build.operators[-1], outputs=(name,))
