"""From a partition's TOSA graph to a stream that has been run, with the facts of how that went."""

import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence

from qpipe.facts import Origin, Repair
from qpipe.facts.program import StreamCheck
from qpipe.worker.backends.ethos_u.vela import blame, repair
from qpipe.worker.backends.ethos_u.vela.compiler import Stream, Vela
from qpipe.worker.backends.ethos_u.vela.repair import Outcome
from qpipe.worker.backends.ethos_u.vela.sites import VelaFix
from qpipe.worker.backends.ethos_u.vela.trials import Trials, upstream
from qpipe.worker.backends.tosa.graph import Block, Graph, Operator


def compile_checked(
    trials: Trials,
    graph: bytes,
    compiled: Callable[[], Stream],
    fixes: Sequence[VelaFix],
    origins: Mapping[str, Origin],
) -> tuple[Outcome, StreamCheck]:
    """`origins` has the user's layer for a tensor's name."""
    outcome = repair.repair(trials, graph, compiled, fixes)
    sys.stdout.write(outcome.stream.log)
    repairs = []
    for name, rewrites in outcome.repairs.items():
        changes = " and ".join(dict.fromkeys(rewrite.description for rewrite in rewrites))
        for rewrite in rewrites:
            origin = origin_of(trials.block, trials.block.producers[rewrite.at], origins)
            note = f"{changes}, {_cost(outcome.added_cycles.get(name))}"
            repairs.append(Repair(fix=name, node=origin.node if origin else rewrite.at, origin=origin, note=note))
    for name, notes in outcome.edits.items():
        for offset, origin in _origins_at(notes, trials.vela, outcome.graph, origins).items():
            node = origin.node if origin else f"offset {offset:#x}"
            repairs.append(Repair(fix=name, node=node, origin=origin, note=notes[offset]))
    check = StreamCheck(samples=trials.expected.samples, cases=len(trials.expected), repairs=repairs)
    if not outcome.fault:
        return outcome, check
    if hazard := blame.hazard_behind(outcome.fault, outcome.stream):
        (origin,) = _origins_at([hazard.operation.command.offset], trials.vela, outcome.graph, origins).values()
        return outcome, check.model_copy(update={"fault": outcome.fault, "origin": origin})
    layer = trials.first_wrong_layer(repair.flat(outcome.repairs))
    found = {
        "fault": outcome.fault,
        "operation": blame.first_wrong_operation(outcome.stream, trials.expected),
        "origin": layer and origin_of(trials.block, layer, origins),
    }
    return outcome, check.model_copy(update=found)


def origin_of(block: Block, operator: Operator, origins: Mapping[str, Origin]) -> Origin | None:
    nearest_first = upstream(block, [operator], len(block.operators))
    names = (re.sub(r"(_n\d+)+$", "", x.output) for x in nearest_first)  # what a rewrite made is named after the old
    return next((origins[name] for name in names if name in origins), None)


def _origins_at(
    offsets: Collection[int], vela: Vela, graph: bytes, origins: Mapping[str, Origin]
) -> dict[int, Origin | None]:
    """The layer of the operation at each offset in Vela's stream. A DMA counts to the operation that follows it."""
    block, *branches = Graph.read(graph).blocks
    sources = {} if branches else vela.sources(graph)  # the database does not say which block it means

    def origin(offset: int) -> Origin | None:
        last = min((end for end in sources if end >= offset), default=None)
        return None if last is None else origin_of(block, block.operators[sources[last]], origins)

    return {offset: origin(offset) for offset in sorted(offsets)}


def _cost(added: int | None) -> str:
    if added is None:
        return "without which Vela crashes"
    if not added:
        return "for no more cycles"
    return f"for {abs(added):,} {'more' if added > 0 else 'fewer'} cycles"
