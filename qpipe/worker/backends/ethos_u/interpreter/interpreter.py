"""Runs a planned stream on batches of inputs."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter import planner
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob, BlobSlot, unwrap
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError, blaming
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware
from qpipe.worker.backends.ethos_u.interpreter.hazards import Hazard, find_hazards
from qpipe.worker.backends.ethos_u.interpreter.memory import (
    CONSTANTS,
    FAST_SCRATCH,
    INPUTS,
    INTERNAL,
    LARGEST_REGION,
    OUTPUTS,
    SCRATCH,
    Array,
    Machine,
    Regions,
)
from qpipe.worker.backends.ethos_u.interpreter.operations import Operation
from qpipe.worker.backends.ethos_u.interpreter.planner import Jump, Wait

Watcher = Callable[[Operation, Array | None], None]

_BYTES_PER_BATCH = 1 << 20
_MOST_ITERATIONS = 10_000


class Interpreter:
    """An interpreter runs one blob. The blob does not say how large its fast scratch is, so a caller who knows may."""

    def __init__(self, blob: Blob, fast_scratch_bytes: int = LARGEST_REGION) -> None:
        if blob.driver_payload is None or blob.constants is None:
            raise StreamError("the blob's commands or weights are in another file")
        if blob.has_state:
            raise StreamError("the blob keeps state in a persistent region, which the interpreter does not know")
        configuration, stream = unwrap(blob.driver_payload)
        self.blob, self.hardware = blob, Hardware.from_configuration(configuration)
        sizes = {CONSTANTS: len(blob.constants), SCRATCH: blob.scratch_bytes, FAST_SCRATCH: fast_scratch_bytes}
        for slot in (*blob.inputs, *blob.outputs):
            if slot.region in (INPUTS, OUTPUTS):
                sizes[slot.region] = max(sizes.get(slot.region, 0), slot.offset + slot.bytes)
        regions = Regions(sizes | {INTERNAL: self.hardware.internal_bytes})
        self.inputs = [_place(slot, regions, f"input {index}") for index, slot in enumerate(blob.inputs)]
        self.outputs = [_place(slot, regions, f"output {index}") for index, slot in enumerate(blob.outputs)]
        self.actions = planner.plan(stream, self.hardware, regions, blob.constants)
        self.sizes = {region: max(used, 1) for region, used in regions.used.items() if region != CONSTANTS}
        self._constants = np.frombuffer(blob.constants, np.uint8)[None]
        self._noises: dict[int, dict[int, Array]] = {}

    @property
    def branches(self) -> bool:
        return any(isinstance(action, Jump) and action.to is not None for action in self.actions)

    @cached_property
    def hazards(self) -> list[Hazard]:
        """Lists where the NPU, which overlaps its operations, may give other results than `run` does."""
        return find_hazards(self.actions, self.hardware)

    def run(self, inputs: Sequence[Array], *, noise: int = 0, watch: Watcher | None = None) -> list[Array]:
        """Takes a stack of samples of any type for each input, and returns a stack of rows of bytes for each output.

        `noise` seeds what the memory holds beforehand. `watch` is shown each operation with its result.
        """
        rows = [np.ascontiguousarray(stack).reshape(len(stack), -1).view(np.uint8) for stack in inputs]
        given, taken = [row.shape[1] for row in rows], [slot.bytes for slot in self.blob.inputs]
        if given != taken:
            raise StreamError(f"the blob takes inputs of {taken} bytes, and gets {given}")
        count = len(rows[0]) if rows else 1
        batches = [
            self._run_batch([row[batch.start : batch.stop] for row in rows], len(batch), noise, watch)
            for batch in self._batches(count, together=watch is not None)
        ]
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    def _batches(self, count: int, *, together: bool) -> Iterator[range]:
        if self.branches:  # each sample takes its own way
            size = 1
        elif together:
            size = count
        else:
            size = max(_BYTES_PER_BATCH // sum(self.sizes.values()), 1)
        return (range(start, min(start + size, count)) for start in range(0, count, size))

    def _run_batch(self, rows: list[Array], count: int, noise: int, watch: Watcher | None) -> list[Array]:
        if noise not in self._noises:
            random = np.random.default_rng(noise)
            self._noises[noise] = {name: random.integers(0, 256, size, np.uint8) for name, size in self.sizes.items()}
        memory = {region: np.tile(filling, (count, 1)) for region, filling in self._noises[noise].items()}
        machine = Machine(memory | {CONSTANTS: self._constants})
        for place, row in zip(self.inputs, rows, strict=True):
            place.write(machine, row[:, None, None])
        for operation in self._path(machine):
            with blaming(operation):
                result = operation.run(machine)
            if watch:
                watch(operation, result)
        return [place.read(machine)[:, 0, 0] for place in self.outputs]

    def _path(self, machine: Machine) -> Iterator[Operation]:
        index, iterations = 0, set[tuple[int, bytes]]()
        while True:
            action, index = self.actions[index], index + 1
            if isinstance(action, Wait):  # each operation ends here before the next begins
                continue
            if isinstance(action, Operation):
                yield action
            elif action.to is None:
                return
            elif machine.condition or not action.is_conditional:
                if action.to < index:
                    state = index, _digest(machine)
                    if state in iterations:
                        raise StreamError(f"{action.command} loops for ever")
                    if len(iterations) == _MOST_ITERATIONS:
                        raise StreamError(f"{action.command} is still looping after {_MOST_ITERATIONS:,} iterations")
                    iterations.add(state)
                index = action.to


def _place(slot: BlobSlot, regions: Regions, name: str) -> FeatureMap:
    with blaming(f"the runtime, for {name},"):
        return FeatureMap.contiguous(slot.region, slot.offset, slot.bytes).claimed(regions, writes=True)


def _digest(machine: Machine) -> bytes:
    digest = hashlib.blake2b(bytes([machine.condition]))
    for region, memory in machine.memory.items():
        if region != CONSTANTS:
            digest.update(memory.data)
    return digest.digest()
