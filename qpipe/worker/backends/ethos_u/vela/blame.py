"""Finds the operation at which a wrong stream leaves its graph.

The stream keeps its tensors in other shapes, orders and pieces than the graph does. So each element is known by its
values over all cases, and an operation is right if every element that it makes is one that the graph has too.
"""

from dataclasses import dataclass

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter import Interpreter, StreamError
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob
from qpipe.worker.backends.ethos_u.interpreter.footprints import Footprint
from qpipe.worker.backends.ethos_u.interpreter.hazards import Hazard
from qpipe.worker.backends.ethos_u.interpreter.memory import CONSTANTS, Array
from qpipe.worker.backends.ethos_u.interpreter.operations import Operation
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.comparison import Expectation
from qpipe.worker.backends.ethos_u.vela.compiler import Stream

_NOBODY, _RUNTIME = -1, -2


@dataclass
class _Record:
    operation: Operation
    is_right: bool
    sources: set[int]
    """It reads the results of these operations, which go by their place in the record."""


def first_wrong_operation(stream: Stream, expected: Expectation) -> str | None:
    """Gives None if the stream does not run, in which case its error names the operation."""
    try:
        interpreter = stream.interpreter
        if interpreter.branches:
            return None
        history = _History(interpreter, expected)
        return history.first_wrong() or history.misplacing() or _with_other_weights(interpreter, stream.other_blob)
    except StreamError:
        return None


def hazard_behind(fault: str, stream: Stream) -> Hazard | None:
    """Finds the hazard that a stream's fault tells of, if it tells of one."""
    try:
        return next((hazard for hazard in stream.interpreter.hazards if str(hazard) == fault), None)
    except StreamError:
        return None


class _History:
    def __init__(self, interpreter: Interpreter, expected: Expectation) -> None:
        self.interpreter, self.expected, block = interpreter, expected, expected.graph.main
        self.factors = np.random.default_rng(0).integers(1 << 62, size=(len(expected), 1))
        self.known = np.unique(np.concatenate([self._prints_of(name) for name in expected.throughout.tensors]))
        self.records: list[_Record] = []
        self.writers = {region: np.full(size, _NOBODY, np.int32) for region, size in interpreter.sizes.items()}
        for place in interpreter.inputs:
            self.writers[place.region][Footprint.of(place).addresses()] = _RUNTIME
        inputs = [expected.tensors[name] for name in block.inputs]
        self.outputs = interpreter.run(inputs, noise=comparison.NOISES[0], watch=self._note)

    def _prints(self, values: Array) -> Array:
        prints: Array = (values.reshape(len(values), -1) * self.factors).sum(0)
        return prints

    def _prints_of(self, name: str) -> Array:
        rows, dtype = self.expected.throughout.tensors[name], self.expected.graph.main.tensors[name].dtype
        if dtype == "bool":  # true is -1 inside the NPU
            return self._prints(np.hstack([rows.view(np.int8), -rows.view(np.int8)]))
        return self._prints(rows.view(dtype))

    def _note(self, operation: Operation, result: Array | None) -> None:
        places = [operand.place for operand in operation.reads if operand.place.region != CONSTANTS]
        writers = (self.writers[place.region][Footprint.of(place).addresses()] for place in places)
        sources = {int(x) for each in writers for x in np.unique(each)}
        if self.records and self.records[-1].operation.writes is None:  # a chain, or kept accumulators
            sources.add(len(self.records) - 1)
        if operation.writes:
            self.writers[operation.writes.region][Footprint.of(operation.writes).addresses()] = len(self.records)
        is_right = operation.is_dma or (
            result is not None and bool(np.isin(self._prints(result.view(f"i{result.itemsize}")), self.known).all())
        )
        self.records.append(_Record(operation, is_right, sources))

    def first_wrong(self) -> str | None:
        """Vela's own intermediate results are not in the graph. They are right if something right is made of them."""
        for record in reversed(self.records):
            if record.is_right and not record.operation.is_dma:
                for source in record.sources - {_NOBODY, _RUNTIME}:
                    self.records[source].is_right = True
        if not (wrong := next((record for record in self.records if not record.is_right), None)):
            return None
        return (
            f"{wrong.operation}, which reads bytes that nothing wrote"
            if _NOBODY in wrong.sources
            else str(wrong.operation)
        )

    def misplacing(self) -> str | None:
        """With every value right, the fault is in where one was put."""
        names = self.expected.graph.main.outputs
        for place, result, name in zip(self.interpreter.outputs, self.outputs, names, strict=False):
            if result.shape[1] != (wanted := self.expected.tensors[name]).shape[1]:
                continue
            writers = self.writers[place.region][Footprint.of(place).addresses()]
            if (wrong := (result != wanted).any(0)).any() and writers.max() >= 0:
                culprit = writers[wrong].max() if writers[wrong].max() >= 0 else writers.max()
                return f"{self.records[culprit].operation}, which puts its result in the wrong place"
        return None


def _with_other_weights(interpreter: Interpreter, other_blob: bytes) -> str | None:
    for ours, theirs in zip(interpreter.actions, Interpreter(Blob.read(other_blob)).actions, strict=False):
        if isinstance(ours, Operation) and isinstance(theirs, Operation) and ours.encoded != theirs.encoded:
            return f"{ours}, whose weights or scales change"
    return None
