"""What a pass is that gives a partition's TOSA graph another form, with exactly the same results."""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from qpipe.npu.memory import Array
from qpipe.worker.backends.tosa.builder import Builder
from qpipe.worker.backends.tosa.graph import Block, Graph, Operator


class Reform:
    """It declares itself as a `Fix` does. The stream that it leads to is still held to the graph as it was."""

    name: ClassVar[str]
    kind: ClassVar[str] = "optimization"
    point: ClassVar[str] = "compiled"
    satisfies: ClassVar[str] = "budget"

    def apply(self, block: Block) -> Iterator[tuple[Block, str]]:
        """Each block is made from the last, and comes with the name of a tensor that it makes in another way."""
        for name in [operator.output for operator in block.computations]:
            if operator := block.producers.get(name):
                build = Builder(block, name)
                if result := self.form(build, operator):
                    block = build.replacing(operator, result)
                    yield block, name

    def form(self, build: Builder, operator: Operator) -> str | None:
        """For a pass that takes one operator at a time: its result, made in another way."""
        raise NotImplementedError


def reformed(graph: bytes, reforms: Sequence[Reform], record: Callable[[str, Block, str], None]) -> bytes:
    """`record` gets the pass's name, the block before it, and the tensor. Without a change, the bytes stay."""
    whole = Graph.read(graph)
    block = whole.main
    for reform in reforms:
        before = block
        for block, tensor in reform.apply(before):  # noqa: B007 (the last block is the result)
            record(reform.name, before, tensor)
    return graph if block is whole.main else whole.with_main(block).serialized()


def array(build: Builder, constant: str) -> Array:
    read = build.tensors[constant].values
    assert read
    return np.reshape(read(), build.shape(constant))


def only_source(block: Block, name: str, op: str) -> Operator | None:
    """The operator that makes a tensor, if it is of this kind and nothing else needs the tensor."""
    operator = block.producers.get(name)
    is_private = len(block.readers(name)) == 1 and name not in block.outputs
    return operator if operator and operator.op == op and is_private else None


def has_plain_weights(block: Block, layer: Operator) -> bool:
    """Whether its parameters are constants, and a weight of zero has the code 0."""
    return all(map(block.is_constant, layer.inputs[1:])) and not any(block.values(layer.inputs[4]))
