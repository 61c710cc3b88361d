"""Finds where a stream lets the NPU touch bytes in the wrong order.

The interpreter ends each operation before it starts the next. The NPU overlaps them, by rules that are taken from
Vela's register command stream generators:

- Two kernel operations may be in flight, and some DMAs. A chain of the U85's counts as one operation.
- A DMA needs a wait between itself and anything in flight that touches the same bytes, if one of the two writes them.
- With BLOCKDEP d, job i of a kernel operation may read nothing that the last d - i blocks of the one before it write.
- No block may overwrite what a later block of the same operation reads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.blocks import Blocks, Operand
from qpipe.worker.backends.ethos_u.interpreter.footprints import Footprint, share_bytes
from qpipe.worker.backends.ethos_u.interpreter.hardware import KERNELS_IN_FLIGHT, Hardware
from qpipe.worker.backends.ethos_u.interpreter.operations import Operation
from qpipe.worker.backends.ethos_u.interpreter.planner import Action, Jump, Wait

Chain = tuple[Operation, ...]
"""The kernel operations of a chain hand their blocks on, so that only the last writes. Most chains have just one."""


@dataclass(frozen=True)
class Hazard:
    operation: Operation
    problem: str

    def __str__(self) -> str:
        return f"{self.operation} {self.problem}"


@dataclass(frozen=True)
class EarlyStart(Hazard):
    """An operation's BLOCKDEP is too high."""

    chain: Chain
    blockdep: int
    safe: int
    """This is the highest BLOCKDEP that would do."""


@dataclass(frozen=True)
class _InFlight:
    """The NPU may still be at work on these operations, which are listed oldest first."""

    kernels: tuple[Chain, ...] = ()
    dmas: tuple[Operation, ...] = ()
    chain: Chain = ()
    """This chain has begun, and its last operation is still to come."""

    def after(self, action: Operation | Wait, hardware: Hardware) -> "_InFlight":
        if isinstance(action, Wait):
            if action.is_for_dma:
                return replace(self, dmas=self.dmas[::-1][: action.leaves][::-1])
            return replace(self, kernels=self.kernels[::-1][: action.leaves][::-1])
        if action.is_dma:
            return replace(self, dmas=(*self.dmas, action)[-hardware.dmas_in_flight :])
        if action.is_chained:
            return replace(self, chain=(*self.chain, action))
        return replace(self, kernels=(*self.kernels, (*self.chain, action))[-KERNELS_IN_FLIGHT:], chain=())


def find_hazards(actions: Sequence[Action], hardware: Hardware) -> list[Hazard]:
    """Follows every way through the stream's branches, and lists the hazards in the order of the stream."""
    found = set[Hazard]()
    for operation, flying in _issues(actions, hardware):
        found.update(_missing_waits(operation, flying), _overwrites(operation))
        if flying.kernels and not (operation.is_dma or operation.is_chained):
            found.update(_early_starts((*flying.chain, operation), flying.kernels[-1]))
    return sorted(found, key=lambda hazard: (hazard.operation.command.offset, hazard.problem))


def _issues(actions: Sequence[Action], hardware: Hardware) -> Iterator[tuple[Operation, _InFlight]]:
    """Yields each operation with each set of others that may be in flight when the NPU comes to it."""
    ahead, seen = [(0, _InFlight())], set[tuple[int, _InFlight]]()
    while ahead:
        if (state := ahead.pop()) in seen:
            continue
        seen.add(state)
        index, flying = state
        if isinstance(action := actions[index], Jump):
            successors = action.to, index + 1 if action.is_conditional else None
            ahead += [(to, flying) for to in successors if to is not None]
            continue
        if isinstance(action, Operation):
            yield action, flying
        ahead.append((index + 1, flying.after(action, hardware)))


def _missing_waits(operation: Operation, flying: _InFlight) -> Iterator[Hazard]:
    kernels = [x for chain in (*flying.kernels, flying.chain) for x in chain] if operation.is_dma else []
    for earlier in (*flying.dmas, *kernels):
        if conflict := _conflict(earlier, operation):
            wait = "DMA_WAIT" if earlier.is_dma else "KERNEL_WAIT"
            yield Hazard(operation, f"may {conflict}, since no {wait} between them waits for that")


def _conflict(earlier: Operation, later: Operation) -> str | None:
    for operand, place in product(later.reads, earlier.changes):
        if share_bytes(operand.place, place):
            return f"read its {operand.name} before {earlier} has written there"
    for operand, place in product(earlier.reads, later.changes):
        if share_bytes(operand.place, place):
            return f"overwrite the {operand.name} that {earlier} is still reading"
    if any(share_bytes(*places) for places in product(earlier.changes, later.changes)):
        return f"write where {earlier} is still writing"
    return None


def _early_starts(chain: Chain, before: Chain) -> Iterator[EarlyStart]:
    blockdep, writer = max(_blocks(x).blockdep for x in chain), before[-1]
    for operation in chain if blockdep else ():
        tables = operation.spoils
        if tables and any(share_bytes(tables, operand.place) for operand in writer.reads):
            problem = f"may put its accumulators over the table that {writer} is still reading"
            yield EarlyStart(operation, _with_values(problem, blockdep, 0), chain, blockdep, 0)
        for operand in operation.reads:
            if (safe := _safe_blockdep(operation, operand, writer, blockdep)) < blockdep:
                problem = f"may read its {operand.name} before {writer} has written there"
                yield EarlyStart(operation, _with_values(problem, blockdep, safe), chain, blockdep, safe)


def _with_values(problem: str, blockdep: int, safe: int) -> str:
    return f"{problem}, since its BLOCKDEP is {blockdep} where at most {safe} is safe"


def _safe_blockdep(reader: Operation, operand: Operand, writer: Operation, most: int) -> int:
    if not (output := writer.destination) or not output.place.is_near(operand.place):
        return most
    written = _blocks(writer)
    last = [Footprint.of(output.place, output.written_for(written[~x])) for x in range(min(most, len(written)))]
    jobs = max(len(x.read_for(_blocks(reader)[0])) for x in reader.reads)
    for number, block in enumerate(islice(_blocks(reader), most)):
        for job, box in zip(range(number * jobs, most), operand.read_for(block), strict=False):
            read = Footprint.of(operand.place, box)
            most = next((job + back for back, x in enumerate(last[: max(most - job, 0)]) if x.meets(read)), most)
    return most


def _overwrites(operation: Operation) -> Iterator[Hazard]:
    if not (output := operation.writes):
        return
    for operand in operation.reads:
        if share_bytes(operand.place, output) and _overtakes(operation, operand):
            yield Hazard(operation, f"overwrites a part of its {operand.name} that it has yet to read")


def _overtakes(operation: Operation, operand: Operand) -> bool:
    """Tells whether the output overwrites bytes that it shares with an operand before they are read."""
    assert operation.destination
    output, source = operation.destination, operand.place
    if operation.is_dma:  # it copies upwards
        return source.span[0] < output.place.span[0]
    start, end = min(source.span[0], output.place.span[0]), max(source.span[1], output.place.span[1])
    written = np.zeros(end - start, bool)
    for block in _blocks(operation):
        if any(written[Footprint.of(source, box).addresses() - start].any() for box in operand.read_for(block)):
            return True
        written[Footprint.of(output.place, output.written_for(block)).addresses() - start] = True
    return False


def _blocks(operation: Operation) -> Blocks:
    assert operation.blocks
    return operation.blocks
