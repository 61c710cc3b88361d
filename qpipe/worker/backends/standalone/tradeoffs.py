"""Cuts a method's calls into chains and picks their stages, in each way that no other beats on both RAM and time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qpipe.facts.dataflow import Access, Dataflow
from qpipe.worker.backends.standalone.chains import Chain
from qpipe.worker.backends.standalone.kernels.stage import KernelStage
from qpipe.worker.backends.standalone.schedule import Schedule
from qpipe.worker.backends.standalone.views import Buffer

_LONGEST_CHAIN = 24


class Tradeoff(NamedTuple):
    cycles: float
    peak_bytes: int
    """So much is live at once. The arena can be larger."""
    chains: tuple[Chain, ...]


def front(scheduled: Schedule, candidates: Sequence[Sequence[KernelStage]], *, spends_time: bool) -> list[Tradeoff]:
    """Lists them from the fastest to the smallest.

    Unless it `spends_time`, every call has its fastest stage, and only light calls follow the first of a chain.
    """
    return _Search(scheduled, candidates, spends_time).run()


class _Search:
    def __init__(self, scheduled: Schedule, candidates: Sequence[Sequence[KernelStage]], spends_time: bool) -> None:
        self.candidates, self.spends_time = candidates, spends_time
        accesses = [Access(call.reads, call.writes) for call in scheduled.calls]
        flow = Dataflow(scheduled.inputs, accesses, scheduled.outputs)
        self.ranges, self.live = flow.live_ranges(), flow.live_sets()
        self.results = [call.destination.buffer for call in scheduled.calls]

    def run(self) -> list[Tradeoff]:
        """The best ways to reach a call each extend one of the best ways to reach an earlier one."""
        fronts = [[Tradeoff(0, 0, ())]]
        for end in range(1, len(self.candidates) + 1):
            options = [
                (before.cycles + cycles, max(before.peak_bytes, peak), before, chain)
                for start, chain in self._chains(end)
                for cycles, peak in [(sum(chain.cycles), self._peak(chain, start, end))]
                for before in fronts[start]
            ]
            fronts.append(best := list[Tradeoff]())
            for cycles, peak, before, chain in sorted(options, key=lambda option: option[:2]):
                if not best or peak < best[-1].peak_bytes:
                    best.append(Tradeoff(cycles, peak, (*before.chains, chain)))
        return fronts[-1]

    def _chains(self, end: int) -> Iterator[tuple[int, Chain]]:
        """Yields the chains that end before a call, each with its first call."""
        own = self.candidates[end - 1]
        yield from ((end - 1, Chain([stage])) for stage in (own if self.spends_time else [min(own, key=_cycles)]))
        for start in reversed(range(max(end - _LONGEST_CHAIN, 0), end - 1)):
            is_light = self.candidates[start + 1][0].follows
            if self.ranges[self.results[start]][1] >= end or not (self.spends_time or is_light):
                return
            members = self.candidates[start:end]
            if not (fastest := Chain.by_rows([min(stages, key=_by_rows) for stages in members])):
                return
            yield start, fastest
            least = max(min(map(_scratch, stages)) for stages in members)
            lean = [min((x for x in stages if _scratch(x) <= least), key=_by_rows) for stages in members]
            if self.spends_time and lean != fastest.stages:
                yield start, Chain(lean, fastest.clocks)

    def _peak(self, chain: Chain, start: int, end: int) -> int:
        def saved(buffer: Buffer, lead: int) -> int:
            return min(buffer.bytes, chain.result.bytes - lead) if self.ranges[buffer][1] < end else 0

        if chain.overlay:
            return chain.overlay.size + sum(x.bytes for x in self.live[start] & self.live[end])
        buffers = {*self.live[start], *chain.writes}
        return sum(x.bytes for x in buffers) - max([0, *(saved(*pair) for pair in chain.leads.items())])


def _cycles(stage: KernelStage) -> float:
    return stage.cycles()


def _by_rows(stage: KernelStage) -> float:
    return stage.cycles(None if not stage.row_access or stage.row_access.is_narrow else 1)


def _scratch(stage: KernelStage) -> int:
    return stage.scratch_bytes(by_rows=True)
