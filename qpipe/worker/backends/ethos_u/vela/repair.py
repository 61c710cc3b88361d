"""Get a right stream out of Vela: by the fixes whose patterns occur, and failing that by a search."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from qpipe.errors import StageError
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.compiler import Stream
from qpipe.worker.backends.ethos_u.vela.forms import Rewrite
from qpipe.worker.backends.ethos_u.vela.sites import VelaFix
from qpipe.worker.backends.ethos_u.vela.trials import Trials
from qpipe.worker.process.vela import CRASHED

Repairs = dict[str, list[Rewrite]]
"""By the name of the fix, in the order in which they are made."""


@dataclass(frozen=True)
class Outcome:
    graph: bytes
    stream: Stream
    fault: str | None
    repairs: Repairs
    added_cycles: dict[str, int]
    """Empty if Vela crashes without the repairs."""
    edits: dict[str, dict[int, str]] = field(default_factory=dict)
    """By the name of the fix, and then by the offset in Vela's listing: what was changed in the stream itself."""


def flat(repairs: Repairs) -> list[Rewrite]:
    return [rewrite for rewrites in repairs.values() for rewrite in rewrites]


def repair(trials: Trials, graph: bytes, compiled: Callable[[], Stream], fixes: Sequence[VelaFix]) -> Outcome:
    """A graph that Vela gets right keeps its bytes. `compiled` gives its stream, or raises what Vela said of it."""
    outcome = _rewritten(trials, graph, compiled, fixes)
    if outcome.fault or not outcome.stream.interpreter.hazards:
        return outcome
    for fix in fixes:
        if edit := fix.edit(outcome.stream):
            outcome = replace(outcome, stream=edit.stream, edits=outcome.edits | {fix.name: edit.notes})
    return replace(outcome, fault=comparison.fault(outcome.stream, trials.block, trials.expected))


def _rewritten(trials: Trials, graph: bytes, compiled: Callable[[], Stream], fixes: Sequence[VelaFix]) -> Outcome:
    """Its stream is as Vela gave it, and BLOCKDEP is not yet judged."""
    try:
        plain = compiled()
    except StageError as error:
        if CRASHED in error.message and (outcome := _past_crash(trials, fixes)):
            return outcome
        raise
    fault = comparison.fault(plain, trials.block, trials.expected, but_blockdep=True)
    repairs = _nonempty({fix.name: [x.rewrites[0] for x in fix.sites(trials.block)] for fix in fixes if fix.always})
    is_exact = trials.is_exact(flat(repairs)) if repairs else not fault
    if not is_exact and len(trials.expected):
        repairs |= _needed(trials, [fix for fix in fixes if not fix.always], flat(repairs))
        for fix in fixes:
            repairs |= _nonempty({fix.name: fix.mend(trials, flat(repairs))})
    if not repairs:
        return Outcome(graph, plain, fault, {}, {})
    streams = [plain, *(trials.compile(so_far) for so_far in _accumulated(repairs))]
    cycles = [stream.estimate.cycles for stream in streams]
    return Outcome(
        graph=trials.serialized(flat(repairs)),
        stream=streams[-1],
        fault=comparison.fault(streams[-1], trials.block, trials.expected, but_blockdep=True),
        repairs=repairs,
        added_cycles={name: after - before for name, before, after in zip(repairs, cycles, cycles[1:], strict=False)},
    )


def _past_crash(trials: Trials, fixes: Sequence[VelaFix]) -> Outcome | None:
    if not len(trials.expected) or not trials.is_exact(rewrites := flat(repairs := _needed(trials, fixes, []))):
        return None
    return Outcome(trials.serialized(rewrites), trials.compile(rewrites), None, repairs, {})


def _nonempty(repairs: Repairs) -> Repairs:
    return {name: rewrites for name, rewrites in repairs.items() if rewrites}


def _accumulated(repairs: Repairs) -> Iterator[list[Rewrite]]:
    for count in range(len(repairs)):
        yield flat(dict(list(repairs.items())[: count + 1]))


def _needed(trials: Trials, fixes: Sequence[VelaFix], settled: list[Rewrite]) -> Repairs:
    """Every site starts with a rewrite. Each in turn then gets the cheapest that will do, or none.

    A site is tried in its surroundings alone, which takes Vela no longer in a large network than in a small one.
    """
    sites = [(fix.name, site) for fix in fixes for site in fix.sites(trials.block)]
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
