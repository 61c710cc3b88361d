"""Holds a TOSA graph that can be rewritten. Arm's serializer reads and writes the file, and cannot edit it."""

import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import tosa_serializer as ts
from numpy.typing import NDArray

from qpipe.facts.dataflow import Access, Dataflow, Product, ProductKind
from qpipe.worker.process.console import captured

Array = NDArray[Any]
SHAPE = "shape"
"""An operand that holds sizes has this type. The file keeps those apart from tensors."""
CONSTANTS = ("CONST", "CONST_SHAPE")
_PRODUCTS: dict[str, ProductKind] = {"MATMUL": "matrix", "TRANSPOSE_CONV2D": "transposed"}
_PRODUCTS |= dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), "convolution")
_LISTED = ("axis", "perms", "pad", "out_pad", "stride", "dilation", "input_unsigned", "output_unsigned")


def numpy_type(dtype: str) -> np.dtype[Any]:
    """Gives the type that holds a value of a TOSA type in memory."""
    return np.dtype({"int4": "int8", "int48": "int64", SHAPE: "int64"}.get(dtype, dtype.replace("fp", "float")))


@dataclass(frozen=True)
class TosaTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    values: Callable[[], Array] | None = field(default=None, compare=False)
    """This reads a constant's values, flat. Weights are large and rarely looked at."""


@dataclass(frozen=True)
class Operator:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """They are in the order of the specification."""

    @property
    def output(self) -> str:
        return self.outputs[0]


@dataclass(frozen=True)
class Block:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: tuple[Operator, ...]
    tensors: Mapping[str, TosaTensor]

    @cached_property
    def producers(self) -> dict[str, Operator]:
        return {name: operator for operator in self.operators for name in operator.outputs}

    @cached_property
    def _readers(self) -> dict[str, list[Operator]]:
        readers: dict[str, list[Operator]] = {}
        for operator in self.operators:
            for name in dict.fromkeys(operator.inputs):
                readers.setdefault(name, []).append(operator)
        return readers

    def readers(self, name: str) -> list[Operator]:
        return self._readers.get(name, [])

    def is_constant(self, name: str) -> bool:
        return name in self.producers and self.producers[name].op in CONSTANTS

    def array(self, constant: str) -> Array:
        read = self.tensors[constant].values
        assert read
        return np.reshape(read(), self.tensors[constant].shape)

    def values(self, constant: str) -> list[int]:
        return list(map(int, self.array(constant).ravel()))

    def holds_codes(self, name: str) -> bool:
        """Tells whether layers pass the tensor on. Wider ones lie inside a layer, where Vela mostly fuses them."""
        return self.tensors[name].dtype in ("int8", "int16", "bool")

    @property
    def computations(self) -> list[Operator]:
        return [operator for operator in self.operators if operator.op not in CONSTANTS]

    def dataflow(self, operators: Sequence[Operator], outputs: Collection[str]) -> Dataflow[str]:
        """Describes some operators by the tensors that they pass on, without their constants."""
        accesses = [Access([name for name in x.inputs if not self.is_constant(name)], x.outputs) for x in operators]
        inputs = {name for x in accesses for name in x.reads}.union(outputs) - {
            name for x in accesses for name in x.writes
        }
        return Dataflow(inputs, accesses, outputs)

    def macs(self, operator: Operator) -> int:
        if not (kind := _PRODUCTS.get(operator.op)):
            return 0
        source, weight, result = (self.tensors[name].shape for name in (*operator.inputs[:2], operator.output))
        return Product(kind, source, weight, result).macs

    def __str__(self) -> str:
        """Lists the computations, without the values of weights, scales and tables."""
        names = {name: f"%{at}" for at, name in enumerate([*self.inputs, *(x.output for x in self.computations)])}

        def declared(name: str) -> str:
            return f"{names[name]}: {self.tensors[name].dtype}{list(self.tensors[name].shape)}"

        def call(operator: Operator) -> str:
            operands = [names[name] for name in operator.inputs if name in names]
            operands += [str(self.values(name)) for name in operator.inputs if self.tensors[name].dtype == SHAPE]
            shown = ((key, x) for key, x in operator.attributes.items() if key in _LISTED and x is not False)
            operands += [f"{key}={list(x) if isinstance(x, tuple) else x}" for key, x in shown]
            return f"{declared(operator.output)} = {operator.op}({', '.join(operands)})"

        lines = [*(f"{declared(name)} = input" for name in self.inputs), *map(call, self.computations)]
        return "\n".join([*lines, f"return {', '.join(names.get(name, name) for name in self.outputs)}"])

    def verify(self, original: "Block") -> None:
        """Each tensor is defined once and before its use, and the inputs and outputs are the original's."""
        defined = set(self.inputs)
        for operator in self.operators:
            assert defined.issuperset(operator.inputs), f"{operator.output} reads a tensor before its definition"
            assert defined.isdisjoint(operator.outputs), f"{operator.output} is defined twice"
            defined.update(operator.outputs)
        ours, theirs = ([x.tensors[name] for name in (*x.inputs, *x.outputs)] for x in (self, original))
        assert ours == theirs and defined.issuperset(self.outputs), "the inputs or outputs have changed"

    def part(self, operators: Collection[Operator]) -> Self:
        """Cuts out some operators. Each tensor between them and the others becomes an input or an output."""
        made = {name for operator in operators for name in operator.outputs}
        read = dict.fromkeys(name for operator in operators for name in operator.inputs)
        inputs = [name for name in read if name not in made and not self.is_constant(name)]
        kept = [x for x in self.operators if x.output in made or (x.op in CONSTANTS and x.output in read)]
        outputs = [
            name
            for operator in operators
            for name in operator.outputs
            if name in self.outputs or any(reader.output not in made for reader in self.readers(name))
        ]
        return replace(self, inputs=tuple(inputs), operators=tuple(kept)).giving(outputs)

    def giving(self, outputs: Sequence[str]) -> Self:
        """Gives the block with these outputs, and only what they need."""
        needed, kept = set(outputs), []
        for operator in reversed(self.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs, operator.outputs)
                kept.append(operator)
        return replace(
            self,
            inputs=tuple(name for name in self.inputs if name in needed),
            outputs=tuple(outputs),
            operators=tuple(reversed(kept)),
            tensors={name: tensor for name, tensor in self.tensors.items() if name in needed},
        )


@dataclass(frozen=True)
class Graph:
    blocks: tuple[Block, ...]
    """The first is the program, and any others are its branches and loops."""
    version: tuple[int, int, int, bool] = (1, 0, 0, False)

    @property
    def main(self) -> Block:
        return self.blocks[0]

    def with_main(self, block: Block) -> Self:
        return replace(self, blocks=(block, *self.blocks[1:]))

    @classmethod
    def read(cls, data: bytes) -> Self:
        serializer = ts.TosaSerializer()
        with tempfile.NamedTemporaryFile() as file, captured():  # it warns of every version but its own
            file.write(data)
            file.flush()
            if not serializer.loadTosaFlatbuffer(file.name):
                raise ValueError("it is not a TOSA graph")
        version = serializer.getGraphTosaVersion()
        blocks = tuple(_read_block(block) for region in serializer.regions for block in region.basicBlocks)
        return cls(blocks, (version._major, version._minor, version._patch, version._draft))

    def serialized(self) -> bytes:
        serializer = ts.TosaSerializer("", ts.ConstMode.EMBED, *self.version)
        _write_block(self.main, serializer.currRegion.currBasicBlock)
        for block in self.blocks[1:]:
            serializer.startRegion(block.name)
            serializer.currRegion.addBasicBlock(block.name)
            _write_block(block, serializer.currRegion.currBasicBlock)
        return bytes(serializer.serialize())


def _read_block(block: Any) -> Block:
    operators = tuple(
        Operator(x.op.name, tuple(x.inputs), tuple(x.outputs), dict(_fields(x.attributes))) for x in block.operators
    )
    constants = {operator.output for operator in operators if operator.op in CONSTANTS}

    def tensor(stored: Any, shape: tuple[int, ...], dtype: str) -> TosaTensor:
        def values() -> Array:
            return _unpacked(bytes(stored.data or ()), dtype)[: math.prod(shape)]

        return TosaTensor(stored.name, shape, dtype, values if stored.name in constants else None)

    tensors = [
        *(tensor(x, tuple(x.shape), x.dtype.name.lower()) for x in map(block.getTensorByName, block.tensors)),
        *(tensor(x, (x.rank,), SHAPE) for x in map(block.getShapeByName, block.shapes)),
    ]
    return Block(block.name, tuple(block.inputs), tuple(block.outputs), operators, {x.name: x for x in tensors})


def _unpacked(data: bytes, dtype: str) -> Array:
    if dtype == "int4":
        pairs = np.frombuffer(data, np.int8)
        return np.column_stack([pairs << 4 >> 4, pairs >> 4]).reshape(-1)
    if dtype == "int48":
        return np.array([int.from_bytes(data[at : at + 6], "little", signed=True) for at in range(0, len(data), 6)])
    return np.frombuffer(data, numpy_type(dtype))


def _fields(attributes: Any) -> Iterator[tuple[str, Any]]:
    for name, member in vars(type(attributes)).items():
        if isinstance(member, property):
            yield name, getattr(attributes, name)


def _write_block(block: Block, stored: Any) -> None:
    for tensor in block.tensors.values():
        values = tensor.values() if tensor.values else None
        if tensor.dtype == SHAPE:
            stored.addShape(tensor.name, tensor.shape[0], values)
        else:
            stored.addTensor(tensor.name, tensor.shape, ts.DType.__members__[tensor.dtype.upper()], values)
    for operator in block.operators:
        op, attributes = ts.Op.__members__[operator.op], ts.TosaSerializerAttribute()
        attributes.setAttribute(op, *operator.attributes.values())
        stored.addOperator(op, operator.inputs, operator.outputs, attributes)
    for name in block.inputs:
        stored.addInput(name)
    for name in block.outputs:
        stored.addOutput(name)
