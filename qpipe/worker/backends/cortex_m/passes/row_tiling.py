from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Repaired
from qpipe.worker.backends.cortex_m.passes import _bands as bands
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.backends.cortex_m.passes._bands import BandPiece
from qpipe.worker.backends.cortex_m.passes._liveness import Liveness
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

_LONGEST_RUN = 12
_BYTES_PER_CALL = 200
"""The runtime's method allocator needs about this much for one more call."""


@dataclass(frozen=True)
class _Tiling:
    """Describes one way to tile the graph up to some call."""

    peak: int = 0
    added_calls: int = 0
    runs: tuple[list[BandPiece], ...] = ()


class RowTiling(calls.KernelOptimization):
    """Runs some layers over one band of rows after another, so that their large results never exist whole.

    Bands overlap by the layers' windows, so the result is exact and some rows are computed twice. The runs and their
    numbers of bands are those with the least RAM, the runtime's own for each further call included.
    """

    name = "row-tiling"
    searched = True

    most_bands: Annotated[int, Field(ge=2)] = 8
    """One run of layers is cut into at most so many bands."""
    most_work: Annotated[float, Field(ge=1)] = 1.3
    """A run in bands may take at most so many times the multiplications that it takes whole."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        graph = Liveness(module, context)
        best: dict[int, list[_Tiling]] = {-1: [_Tiling()]}
        for stop in (*graph.cuts, len(graph.calls) - 1):
            previous = max(best)
            if stop == previous:
                continue
            plain = max(graph.live[previous + 1 : stop + 1])
            found = [_Tiling(max(x.peak, plain), x.added_calls, x.runs) for x in best[previous]]
            for start, pieces in self._runs(graph, list(best), stop, padding.may_be_uneven(context)):
                peak, added = bands.peak(pieces, graph.scratch) + graph.state_bytes, len(pieces) - 1 - (stop - start)
                found += [_Tiling(max(x.peak, peak), x.added_calls + added, (*x.runs, pieces)) for x in best[start]]
            best[stop] = _undominated(found)
        for pieces in reversed(min(best[max(best)], key=lambda x: x.peak + _BYTES_PER_CALL * x.added_calls).runs):
            layers = len({piece.node for piece in pieces if piece.kind == "kernel"})
            yield Repaired(pieces[-1].node, f"{layers} layers run in {len(pieces[-1].reads)} bands")
            _emit(pieces)

    def _runs(
        self, graph: Liveness, starts: list[int], stop: int, uneven: bool
    ) -> Iterator[tuple[int, list[BandPiece]]]:
        for start in (x for x in starts if stop - _LONGEST_RUN <= x and x in graph.cuts and stop in graph.cuts):
            source, run = graph.cuts[start], graph.calls[start + 1 : stop + 1]
            operands = {x for node in run for x in bands.images(node, graph.held)}
            if not all(bands.has_bands(node, graph.held) for node in run) or not operands <= {source, *run}:
                continue
            whole = sum(
                graphs.shape(x)[1] * bands.work_per_row(x) for x in run if graphs.is_call(x, *padding.CONVOLUTIONS)
            )
            for count in range(2, min(self.most_bands, graphs.shape(run[-1])[1]) + 1):
                if bands.work(pieces := bands.plan(source, run, count, graph.held, uneven)) <= self.most_work * whole:
                    yield start, pieces


def _undominated(tilings: list[_Tiling]) -> list[_Tiling]:
    kept: list[_Tiling] = []
    for tiling in sorted(tilings, key=lambda x: (x.added_calls, x.peak)):
        if not kept or tiling.peak < kept[-1].peak:
            kept.append(tiling)
    return kept


def _emit(pieces: list[BandPiece]) -> None:
    last, made = pieces[-1].node, dict[BandPiece, Node]()
    for piece in pieces:
        build, reads = Builder(last, like=piece.node), [made[read] for read in piece.reads]
        if piece.kind == "given":
            made[piece] = piece.node
        elif piece.kind == "crop":
            first = piece.reads[0].rows.start
            made[piece] = calls.cropped(build, reads[0], 1, piece.rows.start - first, piece.rows.stop - first)
        elif piece.kind == "pad":
            reader = next(x.node for x in pieces if piece in x.reads)
            made[piece] = padding.padded(build, reads[0], piece.amounts, -graphs.arguments(reader)["input_offset"])
        elif piece.kind == "kernel":
            operands = {read.node: node for read, node in zip(piece.reads, reads, strict=True)}
            changes = {
                key: operands[x]
                for key, x in graphs.arguments(piece.node).items()
                if isinstance(x, Node) and x in operands
            }
            made[piece] = calls.again(build, **changes, **({"padding": list(piece.amounts)} if piece.amounts else {}))
        else:
            made[piece] = build(calls.aten.cat.default, reads, 1)
    last.replace_all_uses_with(made[pieces[-1]])
