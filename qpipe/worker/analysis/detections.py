"""Tells a detection that is lost, added or moved from one that a near tie has changed.

The candidates' boxes and scores are moved by as much as rounding can move them, and the last steps are run again, many
times. A detection that all those runs keep is certain. So is the absence of any whose score is above all that they add.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.model import DetectionTable
from qpipe.facts.numerics import DetectionErrors
from qpipe.worker.analysis import boxes, choices, scoring
from qpipe.worker.analysis.boxes import RowFormat
from qpipe.worker.analysis.rounding import MARGIN, Nudged, seed_of
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import detection, eager, graphs

_DRAWS = 32
_SLACK = 1.5
"""A value may be off by so many times the most that the runs have moved it."""
_NEAR = 0.1
"""An error of more than this share of a candidate's range is no rounding, whatever quantizing does."""
_LAST_BITS = 2**-11
_MORE_OVERLAP, _FEW = 0.15, 2
_RIVALS = 0.1
"""Boxes that overlap by this much may suppress each other."""


@dataclass(frozen=True)
class _Doubt:
    """Says how far rounding can change the detections of one sample."""

    is_certain: Tensor
    ceiling: Tensor
    """No detection that it adds has a higher score."""
    reach: Tensor
    """It moves each column by this much at most."""
    crowding: Tensor
    """Two boxes of one class overlap by this much at most."""
    fewest: Tensor
    """There are at least so many detections."""


class DetectionJudge:
    def __init__(self, table: DetectionTable, floats: Series) -> None:
        self._table, self._floats = table, floats
        self._format = RowFormat.of(map(self._rows, floats), floats[0][table.outputs[0]].shape[-1])

    def of_quantizing(
        self, exact: GraphModule, quantized: GraphModule, samples: Series, results: Series
    ) -> DetectionErrors:
        runs = (eager.run(eager.revealing(x, self._candidates(x)), samples) for x in (exact, quantized))
        reaches = [(_SLACK * moved).minimum(_NEAR * span) for moved, span in _differences(zip(*runs, strict=True))]
        return self._compared(self._floats, self._doubts(exact, samples, reaches), results, range(len(samples)))

    def record(self, quantized: GraphModule, variants: Sequence[Nudged], samples: Series, folder: Path) -> None:
        """Stores what the kernels' own rounding can change."""
        candidates = self._candidates(quantized)
        runs = [x.run(eager.revealing(x.module, candidates), samples) for x in variants]
        differences = _differences(zip(eager.run(eager.revealing(quantized, candidates), samples), *runs, strict=True))
        reaches = [MARGIN * moved + _LAST_BITS * span for moved, span in differences]
        Series.write(self._stored(folder), map(astuple, self._doubts(quantized, samples, reaches)))

    def of_program(self, folder: Path, shipped: Series, rows: Sequence[int]) -> DetectionErrors:
        """`shipped` has the outputs for the samples that are numbered in `rows`."""
        doubts = (_Doubt(*x) for x in Series(self._stored(folder)).select(rows))
        errors = self._compared(Series(folder / "quantized").select(rows), doubts, shipped, rows)
        pairs = (map(self._rows, x) for x in zip(self._floats.select(rows), shipped, strict=True))
        partners = torch.cat([self._format.partners(*pair) for pair in pairs])
        return errors.model_copy(update={"recall": _share(partners >= 0)})

    def _stored(self, folder: Path) -> Path:
        return folder / f"doubts-{self._table.outputs[0]}"

    def _rows(self, outputs: Sequence[Tensor]) -> Tensor:
        return boxes.rows_of(outputs, self._table)

    def _ends(self, module: GraphModule) -> list[Node]:
        return [graphs.outputs(module)[at] for at in self._table.places]

    def _candidates(self, module: GraphModule) -> list[Node]:
        return sorted(x for x in choices.decision(*self._ends(module))[1] if x.target is detection.candidates)

    def _doubts(self, module: GraphModule, samples: Series, reaches: list[Tensor]) -> Iterator[_Doubt]:
        decide, sources = choices.decision(*self._ends(module))
        reach, generator = dict(zip(self._candidates(module), reaches, strict=True)), torch.Generator()

        def detect(values: Iterable[Tensor]) -> Tensor:
            return self._rows(dict(zip(self._table.places, decide(*values), strict=True)))  # type: ignore[arg-type]

        def direction(draw: int, x: Tensor) -> Tensor | int:
            """Moves all down, then all up, and then each at random: by all of its reach, or by any part of it."""
            drawn = 2 * torch.rand(x.shape, generator=generator) - 1
            return 2 * draw - 1 if draw < 2 else drawn.sign() if draw % 2 else drawn

        for values in eager.run(eager.revealing(module, sources), samples):
            generator.manual_seed(seed_of(values))
            given = list(zip(sources, values, strict=True))
            runs = (
                detect(x + direction(at, x) * reach[y] if y in reach else x for y, x in given) for at in range(_DRAWS)
            )
            yield self._doubt(detect(values), runs)

    def _doubt(self, expected: Tensor, runs: Iterable[Tensor]) -> _Doubt:
        is_certain, added = torch.ones(len(expected), dtype=torch.bool), [torch.tensor([-math.inf])]
        moves = [torch.zeros(1, expected.shape[1])]
        for rows in (runs := [expected, *runs]):
            partners = self._format.partners(expected, rows)
            is_certain &= partners >= 0
            added.append(self._format.scores(rows[_unpaired(partners, rows)]))
            moves.append((rows[partners[partners >= 0]] - expected[partners >= 0]).abs())
        reach = torch.cat(moves).amax(0)
        reach[self._format.box] = reach[self._format.box].max()
        reach = _SLACK * reach + 1e-6 * expected.abs().sum(0)
        crowding, fewest = max(map(self._format.crowding, runs)), min(map(len, runs))
        return _Doubt(is_certain, torch.cat(added).max(), reach, torch.tensor(crowding), torch.tensor(fewest))

    def _compared(
        self, expected: Series, doubts: Iterable[_Doubt], actual: Series, rows: Sequence[int]
    ) -> DetectionErrors:
        faults, is_certain, is_kept, doubts, missing = [], [], [], list(doubts), 0
        # However many ties there are, suppression limits the overlaps and leaves about as many boxes.
        crowding = max(float(doubt.crowding) for doubt in doubts) + _MORE_OVERLAP
        for number, doubt, *sides in zip(rows, doubts, expected, actual, strict=True):
            wanted, got = map(self._rows, sides)
            partners = self._format.partners(wanted, got)
            faults += [f"{fault} in sample {number}" for fault in self._faults(wanted, got, partners, doubt)]
            if (overlap := self._format.crowding(got)) > crowding:
                faults.append(f"keeping two boxes that overlap by {overlap:.0%} in sample {number}")
            missing += int(doubt.fewest) - len(got)
            is_certain.append(doubt.is_certain)
            is_kept.append(partners >= 0)
        if missing > _FEW and not faults:
            faults = [f"giving {missing} detections too few"] * missing
        return DetectionErrors(
            detections=sum(map(len, is_kept)),
            certain=int(torch.cat(is_certain).sum()),
            faults=len(faults),
            first_fault=next(iter(faults), None),
            recall=_share(torch.cat(is_kept)),
        )

    def _faults(self, wanted: Tensor, got: Tensor, partners: Tensor, doubt: _Doubt) -> Iterator[str]:
        form, added = self._format, got[_unpaired(partners, got)]
        slack = 0 if form.score is None else doubt.reach[form.score]
        is_in_doubt = form.scores(added) <= doubt.ceiling + slack
        # The runs may have missed the longer chains of ties by which such a box comes to suppress a certain one.
        may_suppress = (form.overlaps(wanted, added) > _RIVALS) & (
            form.scores(added) + slack >= form.scores(wanted)[:, None]
        )
        is_lost = (partners < 0) & doubt.is_certain & ~(may_suppress & is_in_doubt).any(1)
        yield from (f"losing {form.described(row)}" for row in wanted[is_lost])
        yield from (f"adding {form.described(row)}" for row in added[~is_in_doubt])
        is_judged = (partners >= 0) & doubt.is_certain
        for row, partner in zip(wanted[is_judged], got[partners[is_judged]], strict=True):
            if not ((row - partner).abs() <= doubt.reach).all():
                yield f"giving {form.described(partner)} for {form.described(row)}"


def _differences(runs: Iterable[Sequence[Sequence[Tensor]]]) -> list[tuple[Tensor, Tensor]]:
    """Gives the most that other runs move each tensor of the first, and its largest magnitude.

    Both are by column, since one tensor may hold boxes and scores. The longest axis is that of the candidates.
    """
    found: dict[int, Tensor] = {}
    for exact, *others in runs:
        for at, values in enumerate(exact):
            moves = torch.stack([scoring.difference(values, x[at]) for x in (exact, *others)]).abs().amax(0)
            both = torch.stack([moves.float(), values.abs()]).nan_to_num(0, 0, 0)
            both = both.amax(1 + int(torch.tensor(values.shape).argmax()), keepdim=True) if values.dim() else both
            found[at] = both.maximum(found.get(at, both))
    return [(moved, span) for moved, span in found.values()]


def _unpaired(partners: Tensor, rows: Tensor) -> Tensor:
    return ~torch.isin(torch.arange(len(rows)), partners)


def _share(mask: Tensor) -> float | None:
    return float(mask.double().mean()) if len(mask) else None
