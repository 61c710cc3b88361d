"""Gets a correct stream out of Vela, by rewriting the sites of the graph at which it goes wrong."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from qpipe.errors import StageError
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.compiler import Stream
from qpipe.worker.backends.ethos_u.vela.process import CRASHED
from qpipe.worker.backends.ethos_u.vela.rewrites import Rewrite, rewritten
from qpipe.worker.backends.ethos_u.vela.trials import VelaTrials
from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.passes.graph import PassGraph

Repairs = dict[str, list[Rewrite]]
"""Rewrites are listed by the name of their fix, in the order in which they are made."""


@dataclass(frozen=True)
class Site:
    operator: Operator
    rewrites: list[Rewrite]
    """The cheapest comes first, and the surest last."""


class Compilation(PassGraph):
    """Holds a TOSA graph and its stream for the passes at the point `vela`.

    Passes first propose sites. Those are tried together when something asks for the outcome, since one rewrite may
    cure another's site. What a repair costs is known only at the end, so `checked.py` reports the repairs.
    """

    def __init__(self, trials: VelaTrials, graph: bytes, compiled: Callable[[], Stream]) -> None:
        """`compiled` waits for the stream of the graph as it is, or raises what Vela said of it."""
        self.trials, self._graph, self._compiled = trials, graph, compiled
        self._proposals: list[tuple[str, Iterable[Site], bool]] = []
        self._judged: tuple[Stream, str | None] | None = None
        self.was_wrong = False
        """Vela got the graph wrong, so the rewrites may not be enough. This is known once they have been asked for."""
        self.edits: dict[str, dict[int, str]] = {}
        """Changes to the stream itself are noted by the name of their fix, and by the offset in Vela's listing."""

    def __str__(self) -> str:
        return str(self.trials.block)

    def verify(self) -> None:
        rewritten(self.trials.expected.graph, self.rewrites).main.verify(self.trials.block)

    def propose(self, fix: str, sites: Iterable[Site], *, always: bool) -> None:
        self._proposals.append((fix, sites, always))

    @cached_property
    def _plain(self) -> Stream | StageError:
        try:
            return self._compiled()
        except StageError as error:
            if CRASHED in error.message and len(self.trials.expected):
                return error
            raise

    @cached_property
    def repairs(self) -> Repairs:
        if isinstance(self._plain, StageError):
            repairs = self._needed([(fix, x) for fix, sites, _ in self._proposals for x in sites], [])
            if not self.trials.is_exact(_flat(repairs)):
                raise self._plain
            return repairs
        forced = {fix: [x.rewrites[0] for x in sites] for fix, sites, always in self._proposals if always}
        repairs = {fix: rewrites for fix, rewrites in forced.items() if rewrites}
        is_exact = self.trials.is_exact(_flat(repairs)) if repairs else not self._fault(self._plain)
        self.was_wrong = not is_exact and bool(len(self.trials.expected))
        optional = ((fix, x) for fix, sites, always in self._proposals if not always for x in sites)
        return repairs | self._needed(list(optional), _flat(repairs)) if self.was_wrong else repairs

    @property
    def rewrites(self) -> list[Rewrite]:
        return _flat(self.repairs)

    @property
    def graph(self) -> bytes:
        """A graph that Vela gets right keeps its bytes."""
        return self.trials.serialized(self.rewrites) if self.repairs else self._graph

    @cached_property
    def stream(self) -> Stream:
        return (
            self._plain if not self.repairs and isinstance(self._plain, Stream) else self.trials.compile(self.rewrites)
        )

    def fault(self, *, but_blockdep: bool = False) -> str | None:
        """Says what is wrong with the stream, if anything is."""
        fault = self._fault(self.stream)
        return fault if fault or but_blockdep else next(map(str, self.stream.interpreter.hazards), None)

    def added_cycles(self) -> dict[str, int]:
        """Gives what each fix costs, or nothing if Vela crashes without the repairs."""
        if isinstance(self._plain, StageError) or not self.repairs:
            return {}
        *earlier, _ = itertools.accumulate(self.repairs.values())
        cycles = [x.estimate.cycles for x in (self._plain, *map(self.trials.compile, earlier), self.stream)]
        return {fix: b - a for fix, (a, b) in zip(self.repairs, itertools.pairwise(cycles), strict=True)}

    def _fault(self, stream: Stream) -> str | None:
        if not self._judged or self._judged[0] is not stream:  # running a stream takes long
            self._judged = stream, comparison.fault(stream, self.trials.block, self.trials.expected, but_blockdep=True)
        return self._judged[1]

    def _needed(self, sites: list[tuple[str, Site]], settled: list[Rewrite]) -> Repairs:
        """Starts every site with a rewrite, and then gives each in turn the cheapest that will do, or none.

        A site is tried in its surroundings alone, which takes Vela no longer in a large network than in a small one.
        """
        trials = self.trials
        sites.sort(key=lambda pair: trials.block.operators.index(pair[1].operator))
        cheapest, surest = ([site.rewrites[end] for _, site in sites] for end in (0, -1))
        chosen: list[Rewrite | None] = [*(cheapest if trials.is_exact([*settled, *cheapest]) else surest)]
        for index, (_, site) in enumerate(sites):
            part = trials.surroundings(site.operator)
            for option in (None, *site.rewrites):
                chosen[index] = option
                if trials.is_exact([*settled, *filter(None, chosen)], part):
                    break
            else:
                chosen[index] = None
        repairs: Repairs = {}
        for (name, _), rewrite in zip(sites, chosen, strict=True):
            if rewrite:
                repairs.setdefault(name, []).append(rewrite)
        return repairs


def _flat(repairs: Repairs) -> list[Rewrite]:
    return [rewrite for rewrites in repairs.values() for rewrite in rewrites]
