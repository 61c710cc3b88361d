"""Runs passes on a partition's TOSA graph. They have to keep its results exactly."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np

from qpipe.facts import Origin
from qpipe.fixes import Context, Kind, Pass
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Array, Block, Graph, Operator
from qpipe.worker.backends.tosa.neighbours import origin_of
from qpipe.worker.passes.graph import PassGraph


class TosaModule(PassGraph):
    """Holds a TOSA graph while passes replace its main block. `origins` has the user's layer for a tensor's name."""

    def __init__(self, data: bytes, origins: Mapping[str, Origin] | None = None) -> None:
        self._data, self._graph, self._origins = data, Graph.read(data), origins or {}
        self.block = self._before = self._graph.main

    def __str__(self) -> str:
        return str(self.block)

    def serialized(self) -> bytes:
        """A graph that no pass has changed keeps its bytes."""
        return self._data if self.block is self._graph.main else self._graph.with_main(self.block).serialized()

    def begin(self, *, is_foreign: bool) -> None:
        self._before = self.block

    def locate(self, place: str) -> tuple[str, Origin | None]:
        return place, origin_of(self._before, self._before.producers[place], self._origins)

    def verify(self) -> None:
        self.block.verify(self._graph.main)


class TosaPass(Pass[TosaModule]):
    """Replaces one operator at a time. The compiled stream is still compared with the graph as it first was."""

    kind: ClassVar[Kind] = "optimization"
    point = "compiled"
    satisfies = "budget"

    def apply(self, module: TosaModule, context: Context) -> Iterator[str]:
        for name in [operator.output for operator in module.block.computations]:
            if operator := module.block.producers.get(name):
                build = TosaBuilder(module.block, name)
                if result := self.replacement(build, operator):
                    module.block = build.replacing(operator, result)
                    yield name

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        """Builds the operator's result in another way, or gives None to leave it."""
        raise NotImplementedError


def array(build: TosaBuilder, constant: str) -> Array:
    read = build.tensors[constant].values
    assert read
    return np.reshape(read(), build.shape(constant))


def only_source(block: Block, name: str, op: str) -> Operator | None:
    """Finds the operator that makes a tensor, if it is of this kind and nothing else needs the tensor."""
    operator = block.producers.get(name)
    is_private = len(block.readers(name)) == 1 and name not in block.outputs
    return operator if operator and operator.op == op and is_private else None


def has_plain_weights(block: Block, layer: Operator) -> bool:
    """Tells whether its parameters are constants, and a weight of zero has the code 0."""
    return all(map(block.is_constant, layer.inputs[1:])) and not any(block.values(layer.inputs[4]))


def whole_factor(block: Block, name: str) -> int | None:
    """Gives the factor of the RESCALE that makes a tensor, if there is one and it rounds nothing."""
    rescale = block.producers.get(name)
    if not (rescale and rescale.op == "RESCALE") or rescale.attributes["per_channel"]:
        return None
    (multiplier,), (shift,) = block.values(rescale.inputs[1]), block.values(rescale.inputs[2])
    return None if multiplier % (1 << shift) else multiplier >> shift


def shifted(build: TosaBuilder, rescale: Operator, source: str, by: int) -> str:
    """Adds a RESCALE again, on another source and with a longer shift to the right."""
    shifts = build.constant([shift + by for shift in build.block.values(rescale.inputs[2])], "int8")
    return build.again(rescale, [source, rescale.inputs[1], shifts, *rescale.inputs[3:]])
