"""Compares a command stream with what the TOSA reference model makes of its graph."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter import Interpreter, StreamError
from qpipe.worker.backends.ethos_u.interpreter.hazards import EarlyStart
from qpipe.worker.backends.ethos_u.interpreter.memory import Array
from qpipe.worker.backends.ethos_u.vela.compiler import Stream
from qpipe.worker.backends.tosa import reference_model
from qpipe.worker.backends.tosa.graph import Block, Graph

Case = Sequence[Array]
"""A case has the flat bytes of each input of a graph and, once they are known, of each output."""

NOISES = 1, 2
_STORED_TYPES = ("bool", "int8", "int16", "int32")


def random_cases(block: Block, count: int, seen: Callable[[], Sequence[Case]] = tuple) -> Iterator[Case]:
    """Draws codes over the whole range, and then ever closer around a random centre, so that some avoid saturation.

    A 32-bit input is most often an index, so it takes its values from the `seen` cases.
    """
    random = np.random.default_rng(0)

    def draw(position: int, narrowing: int) -> Array:
        tensor = block.tensors[block.inputs[position]]
        size = math.prod(tensor.shape)
        if tensor.dtype in ("int8", "int16"):
            limits = np.iinfo(tensor.dtype)
            width = (limits.max - limits.min) // narrowing
            low = random.integers(limits.min, limits.max - width, endpoint=True)
            return random.integers(low, low + width, size, endpoint=True)
        if tensor.dtype == "bool" or not seen():
            return random.integers(0, 2, size)
        values: Array = random.choice(np.concatenate([case[position].view(tensor.dtype) for case in seen()]), size)
        return values

    for number in range(count):
        yield [
            draw(position, (1, 1, 2, 4)[number % 4]).astype(block.tensors[name].dtype).view(np.uint8)
            for position, name in enumerate(block.inputs)
        ]


def loops(graph: Graph) -> bool:
    """On random inputs, a loop may never end."""
    return any(operator.op == "WHILE_LOOP" for block in graph.blocks for operator in block.operators)


def completed(graph: bytes, inputs: Iterable[Case]) -> Iterator[Case]:
    """Adds its outputs to each case, and drops those for which the specification gives no result."""
    for case in inputs:
        with suppress(reference_model.Undefined):
            yield [*case, *reference_model.run(graph, case)]


@dataclass(frozen=True)
class Expectation:
    """Holds a graph's inputs and outputs on some cases. Each is a stack of rows of bytes, under its tensor's name."""

    graph: Graph
    tensors: Mapping[str, Array]

    @classmethod
    def stacked(cls, graph: Graph, cases: Iterable[Case]) -> Self:
        columns = [np.stack(column) for column in zip(*cases, strict=True)]
        return cls(graph, dict(zip((*graph.main.inputs, *graph.main.outputs), columns, strict=False)))

    @classmethod
    def load(cls, graph: Graph, file: Path) -> Self:
        with np.load(file) as stored:
            return cls(graph, dict(stored))

    def save(self, file: Path) -> None:
        np.savez(file, **self.tensors)

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values()), ()))

    @cached_property
    def throughout(self) -> "Expectation":
        """Adds every intermediate tensor, except accumulators of 48 bits."""
        block = self.graph.main
        inner = [name for x in block.computations for name in x.outputs if block.tensors[name].dtype in _STORED_TYPES]
        revealing = self.graph.with_main(block.giving(inner))
        cases = ([self.tensors[name][case] for name in revealing.main.inputs] for case in range(len(self)))
        found = Expectation.stacked(revealing, completed(revealing.serialized(), cases))
        return Expectation(self.graph, {**found.tensors, **self.tensors})


def fault(stream: Stream, block: Block, expected: Expectation, *, but_blockdep: bool = False) -> str | None:
    """Says what is wrong with the stream that Vela made of `block`, if anything is.

    A BLOCKDEP that is too high is mended in the stream, so `but_blockdep` leaves it aside while rewrites are tried.
    """
    try:
        interpreter = stream.interpreter
        if len(expected) and (difference := _difference(interpreter, block, expected)):
            return difference
    except StreamError as error:
        return str(error)
    if stream.blob != stream.other_blob:
        return "its bytes change with what Vela's heap held"
    hazards = [x for x in interpreter.hazards if not isinstance(x, EarlyStart)]
    return next(map(str, hazards if hazards or but_blockdep else interpreter.hazards), None)


def _difference(interpreter: Interpreter, block: Block, expected: Expectation) -> str | None:
    runs = [interpreter.run([expected.tensors[name] for name in block.inputs], noise=noise) for noise in NOISES]
    if (given := [x.shape[1] for x in runs[0]]) != (due := [expected.tensors[x].shape[1] for x in block.outputs]):
        return f"it gives outputs of {given} bytes, and the graph of {due}"
    for index, (name, *results) in enumerate(zip(block.outputs, *runs, strict=True)):
        dtype = "uint8" if block.tensors[name].dtype == "bool" else block.tensors[name].dtype
        wanted, first, second = (x.view(dtype).astype(np.int64) for x in (expected.tensors[name], *results))
        if (errors := np.maximum(abs(first - wanted), abs(second - wanted))).any():
            wrong = f"{np.count_nonzero(errors):,} of {errors.size:,} values of its output {index}"
            noise = ", and they change with what the scratch held" if (first != second).any() else ""
            return f"{wrong} differ from the graph's, by up to {errors.max():,}{noise}"
    return None
