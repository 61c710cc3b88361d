"""Reports how a partition's stream was repaired, or where it is still wrong."""

import sys
from collections.abc import Collection, Mapping

from qpipe.facts import Origin, Repair
from qpipe.facts.program import StreamCheck
from qpipe.worker.backends.ethos_u.vela import blame
from qpipe.worker.backends.ethos_u.vela.compilation import Compilation
from qpipe.worker.backends.ethos_u.vela.compiler import Vela
from qpipe.worker.backends.tosa.graph import Graph
from qpipe.worker.backends.tosa.neighbours import origin_of


def check(compilation: Compilation, origins: Mapping[str, Origin]) -> StreamCheck:
    """`origins` has the user's layer for a tensor's name."""
    trials, stream, added = compilation.trials, compilation.stream, compilation.added_cycles()
    sys.stdout.write(stream.log)
    repairs = []
    for name, rewrites in compilation.repairs.items():
        note = f"{' and '.join(dict.fromkeys(x.description for x in rewrites))}, {_cost(added.get(name))}"
        for rewrite in rewrites:
            origin = origin_of(trials.block, trials.block.producers[rewrite.at], origins)
            repairs.append(Repair(fix=name, node=origin.node if origin else rewrite.at, origin=origin, note=note))
    for name, notes in compilation.edits.items():
        for offset, origin in _origins_at(notes, trials.vela, compilation.graph, origins).items():
            node = origin.node if origin else f"offset {offset:#x}"
            repairs.append(Repair(fix=name, node=node, origin=origin, note=notes[offset]))
    operation = origin = None
    if (fault := compilation.fault()) and (hazard := blame.hazard_behind(fault, stream)):
        (origin,) = _origins_at([hazard.operation.command.offset], trials.vela, compilation.graph, origins).values()
    elif fault:
        layer = trials.first_wrong_layer(compilation.rewrites)
        operation = blame.first_wrong_operation(stream, trials.expected)
        origin = origin_of(trials.block, layer, origins) if layer else None
    return StreamCheck(cases=len(trials.expected), repairs=repairs, fault=fault, operation=operation, origin=origin)


def _origins_at(
    offsets: Collection[int], vela: Vela, graph: bytes, origins: Mapping[str, Origin]
) -> dict[int, Origin | None]:
    """Finds the layer of the operation at each offset in the stream. A DMA counts to the operation after it."""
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
