"""Runs several stages row by row, so that a tensor between them needs only a line buffer of a few rows.

Time passes in ticks. A stage has a row due every `period` ticks from its `delay` on, which is as late as its readers
allow. Before it adds rows to its line buffer, it drops those that no reader needs, and slides the rest to the front.
Nothing is computed twice.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from qpipe.facts.lifetimes import aligned
from qpipe.worker.backends.standalone.kernels.stage import KernelStage, Overlay, RowAccess
from qpipe.worker.backends.standalone.views import Buffer
from qpipe.worker.backends.tosa.graph import Array

_NARROW_TICKS = 12
"""Where rows are single pixels, a round has so many ticks, which every tile divides."""
_CALL_CYCLES = 80


@dataclass(frozen=True)
class RowClock:
    """Says when the rows of a stage are due."""

    access: RowAccess
    readers: list[int]
    period: int
    delay: int

    def due(self, ticks: Array) -> Array:
        return np.clip((ticks - self.delay) // self.period, 0, self.access.rows)


@dataclass(frozen=True, eq=False)
class Chain:
    """Describes one numbered call of the firmware. A chain of one stage runs whole, and has no clocks."""

    stages: Sequence[KernelStage]
    clocks: Sequence[RowClock] = field(default=())

    @classmethod
    def by_rows(cls, stages: Sequence[KernelStage]) -> Self | None:
        """Gives None unless all stages but the last have readers here, which walk the same rows at the same rate."""
        accesses = [stage.row_access for stage in stages if stage.row_access]
        if len(accesses) < len(stages):
            return None
        clocks = {len(stages) - 1: RowClock(accesses[-1], [], math.prod(x.stride for x in accesses), 0)}
        for at in reversed(range(len(stages) - 1)):
            buffer = stages[at].call.destination.buffer
            readers = {x: clocks[x] for x in sorted(clocks) if buffer in stages[x].call.reads}
            periods, pitch = {x.period // x.access.stride for x in readers.values()}, accesses[at].pitches.get(buffer)
            if len(periods) != 1 or not pitch or any(x.access.pitches.get(buffer) != pitch for x in readers.values()):
                return None
            (period,) = periods
            delay = min(x.delay - period * (x.access.reach - x.access.stride - x.access.pad) for x in readers.values())
            clocks[at] = RowClock(accesses[at], list(readers), period, delay)
        unit, start = math.gcd(*(x.period for x in clocks.values())), min(x.delay for x in clocks.values())
        ordered = (clocks[at] for at in range(len(stages)))
        return cls(
            stages, [RowClock(x.access, x.readers, x.period // unit, (x.delay - start) // unit) for x in ordered]
        )

    @property
    def result(self) -> Buffer:
        return self.stages[-1].call.destination.buffer

    @property
    def writes(self) -> list[Buffer]:
        return [*self.stages[-1].call.writes, *filter(None, [self.scratch])]

    @property
    def overlay(self) -> Overlay | None:
        return self.stages[0].overlay

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        if self.overlay:  # one for each slot
            return [buffer for buffer, _ in self.overlay.inputs]
        own = {stage.call.destination.buffer for stage in self.stages[:-1]}
        return list(dict.fromkeys(x for stage in self.stages for x in stage.call.reads if x not in own))

    @property
    def ticks_per_round(self) -> int:
        return _NARROW_TICKS if all(clock.access.is_narrow for clock in self.clocks) else 1

    @functools.cached_property
    def _progress(self) -> list[Array]:
        """Gives the rows that each stage has done at the start, and after each round."""
        last, step = self.clocks[-1], self.ticks_per_round
        ticks = np.arange(0, last.delay + last.period * last.access.rows + step, step)
        return [clock.due(ticks) for clock in self.clocks]

    def _first_needed(self, readers: Sequence[int]) -> Array:
        """Gives the first row that some stage has yet to read, at the start of each round."""
        return functools.reduce(np.minimum, (self.clocks[x].access.first_read(self._progress[x][:-1]) for x in readers))

    @functools.cached_property
    def _line_buffers(self) -> list[tuple[int, int]]:
        """Gives the size of each, and the bytes that slide in it."""
        found = []
        for stage, clock, done in zip(self.stages[:-1], self.clocks, self._progress, strict=False):
            new, pitch = np.diff(done), clock.access.pitches[stage.call.destination.buffer]
            kept = np.maximum(done[:-1] - self._first_needed(clock.readers), 0)[new > 0]
            found.append((int((kept + new[new > 0]).max(initial=0)) * pitch, int(kept.sum()) * pitch))
        return found

    @functools.cached_property
    def layout(self) -> tuple[dict[Buffer, int], list[int], int]:
        """Gives the offset in the scratch of each line buffer and of each stage's own scratch, and the whole size."""
        sizes = [aligned(stage.scratch_bytes(by_rows=bool(self.clocks))) for stage in self.stages]
        # A stage without a row of results for each step carries something from one step to the next.
        carried = sizes[-1] if self.clocks and self.result not in self.clocks[-1].access.pitches else 0
        shared = max(sizes[:-1] if carried else sizes)
        places, end = {}, shared + carried
        for stage, (size, _) in zip(self.stages, self._line_buffers if self.clocks else (), strict=False):
            places[stage.call.destination.buffer], end = end, end + aligned(size)
        return places, [*[0] * (len(sizes) - 1), shared if carried else 0], end

    @functools.cached_property
    def scratch(self) -> Buffer | None:
        size = self.layout[2]
        return Buffer(f"{self.result.name}_scratch", "int8", (size,)) if size else None

    @functools.cached_property
    def leads(self) -> Mapping[Buffer, int]:
        """Its result may overlap each of these operands, if it starts at least so many bytes before it."""
        if not self.clocks:
            return self.stages[0].leads
        found, written = {}, self._progress[-1][1:] * self.clocks[-1].access.pitches.get(self.result, 0)
        for buffer in self.reads:
            readers = [at for at, stage in enumerate(self.stages) if buffer in stage.call.reads]
            pitch, *others = {self.clocks[at].access.pitches.get(buffer) for at in readers}
            if pitch and not others and written.any():
                found[buffer] = int((written - self._first_needed(readers) * pitch)[written > 0].max(initial=0))
        return found

    @functools.cached_property
    def cycles(self) -> list[float]:
        """Estimates the cycles of each stage."""
        if not self.clocks:
            return [self.stages[0].cycles()]
        steps, slid = (np.diff(done) for done in self._progress), [*(size for _, size in self._line_buffers), 0]
        return [
            stage.cycles(max(int(new.max()), 1)) + _CALL_CYCLES * np.count_nonzero(new) + stage.core.byte_copy * size
            for stage, new, size in zip(self.stages, steps, slid, strict=True)
        ]
