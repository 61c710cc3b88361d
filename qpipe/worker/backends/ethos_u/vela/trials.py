"""Compiles a graph, a part of it or a rewrite of it, and compares each stream with the original's results."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from qpipe.errors import StageError
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.comparison import Expectation
from qpipe.worker.backends.ethos_u.vela.compiler import Stream, Vela
from qpipe.worker.backends.ethos_u.vela.rewrites import Rewrite, rewritten
from qpipe.worker.backends.tosa.graph import Block, Operator
from qpipe.worker.backends.tosa.neighbours import downstream, upstream


@dataclass(frozen=True)
class VelaTrials:
    vela: Vela
    expected: Expectation

    @property
    def block(self) -> Block:
        return self.expected.graph.main

    def serialized(self, rewrites: Sequence[Rewrite]) -> bytes:
        return rewritten(self.expected.graph, rewrites).serialized()

    def compile(self, rewrites: Sequence[Rewrite]) -> Stream:
        return self.vela.compile(self.serialized(rewrites))

    def is_exact(self, rewrites: Sequence[Rewrite], part: Block | None = None) -> bool | None:
        """Tries the whole graph or a part after the rewrites, ignoring BLOCKDEP. Gives None if Vela refuses it."""
        graph = rewritten(self.expected.graph.with_main(part or self.block), rewrites)
        try:
            stream = self.vela.compile(graph.serialized())
        except StageError:
            return None
        expected = self.expected.throughout if part else self.expected
        return not comparison.fault(stream, graph.main, expected, but_blockdep=True)

    def up_to(self, layer: Operator) -> Block | None:
        """Gives the part that ends with this layer. None stands for the whole."""
        layers = layer_ends(self.block)
        if layer is layers[-1]:
            return None
        needed = self.block.giving([x.output for x in layers[: layers.index(layer) + 1]])
        return self.block.part(needed.computations)

    def first_wrong_layer(self, rewrites: Sequence[Rewrite], after: Operator | None = None) -> Operator | None:
        """Finds a layer with which the stream goes from right to wrong, given that the whole is wrong."""
        layers = layer_ends(self.block)
        start = layers.index(after) + 1 if after else 0
        if start == len(layers):
            return None

        def is_wrong(layer: Operator) -> bool:
            return self.is_exact(rewrites, self.up_to(layer)) is False

        return layers[bisect.bisect_left(layers, True, start, len(layers) - 1, key=is_wrong)]

    def surroundings(self, operator: Operator) -> Block:
        """Cuts out enough for Vela to treat the operator as it does in the whole graph, most of the time."""
        operands = (name for name in operator.inputs if not self.block.is_constant(name))
        beside = downstream(self.block, [reader for name in operands for reader in self.block.readers(name)], 1)
        before, after = upstream(self.block, [operator], 3), downstream(self.block, [operator], 2)
        near = {x.output for x in (*before, *beside, *after)}
        # A layer's other operands decide what Vela fuses, so each layer comes whole.
        near |= {x.output for x in upstream(self.block, [self.block.producers[name] for name in near], 1)}
        return self.block.part([x for x in self.block.computations if x.output in near])


def layer_ends(block: Block) -> list[Operator]:
    """Lists the operators after which the graph can be cut."""
    return [x for x in block.computations if block.holds_codes(x.output) or x.output in block.outputs]
