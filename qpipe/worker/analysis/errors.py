"""Measures an output's error as a user would judge it: against its variation, by part, by column and by sample.

One SQNR over a whole output is dominated by its largest values. An offset, a column of pixel coordinates or a few loud
samples then hide that everything else has been rounded away. The checks, the searches and the repair of outputs all
take their figures from here.
"""

from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch import Tensor

from qpipe.facts.numerics import OutputError, Part, SampleErrors
from qpipe.worker.analysis import batches, scoring
from qpipe.worker.analysis.columns import Columns, Kind
from qpipe.worker.analysis.output_sources import Sources
from qpipe.worker.frontend.data.series import Series

_FEWEST_VALUES = 4
"""Fewer values than this say nothing about how much something varies."""
_FLOAT_NOISE = 1e-12
"""Float32 rounding alone could give a variance of this share of a value's square."""
_LOST = 0.25
"""With noise of this share of its power, a sample's error is half its size."""
_OUTLYING = 9
"""A sample this many variances (three deviations) from the mean is a rare event, such as a fault or a peak."""
_ROUNDED_AWAY_DB = 6
_LOST_DB = {"features": 10, "scores": 0}
_CLEARLY_BETTER_DB = 10


class Errors:
    """Accumulates the errors of one output over any number of samples."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._slices = sources, batches.SliceMeans()
        self._elements = self._rank = 0
        self._sum = self._power = self._noise = 0.0
        self._samples = [torch.zeros(4, 0, dtype=torch.float64)]
        """The rows hold each sample's number of elements, their sum, their power and their noise."""
        self._of_parts = torch.zeros(2, max((x.number for x in sources.parts), default=0) + 1, dtype=torch.float64)

    @classmethod
    def between(cls, expected: Series, actual: Series, output: int, sources: Sources) -> Self:
        errors = cls(sources)
        for pair in batches.of_output(output, expected, actual):
            errors.add(*pair)
        return errors

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """Adds a batch, whose axis 0 counts samples."""
        if not expected.numel():
            return
        values, noise = expected.double().nan_to_num(0, 0, 0), scoring.difference(expected, actual).square()
        power = values.square()
        sums = torch.stack([x.reshape(len(x), -1).sum(1) for x in (torch.ones_like(values), values, power, noise)])
        self._samples.append(sums)
        _, total, powers, noises = sums.sum(1).tolist()
        self._elements, self._sum = self._elements + values.numel(), self._sum + total
        self._power, self._noise = self._power + powers, self._noise + noises
        if (numbers := self._sources.numbers) is not None:
            self._of_parts.index_add_(1, numbers.flatten(), torch.stack([power.sum(0), noise.sum(0)]).flatten(1))
        if self._sources.quantities is not False:
            quantities = torch.stack([torch.ones_like(values), values, power, noise, values == 0])
            self._slices.add(quantities.where(torch.as_tensor(self._sources.quantities), 0))
            self._rank = values.dim() - 1

    @property
    def sqnr_db(self) -> float:
        return scoring.decibels(self._power, self._noise)

    @property
    def variation_db(self) -> float:
        """Returns the SQNR with the output's mean removed, or the plain SQNR for probabilities and for a constant."""
        variation = self._power - self._sum**2 / max(self._elements, 1)
        varies = self._elements >= _FEWEST_VALUES and variation > _FLOAT_NOISE * self._power
        if self._sources.are_probabilities or not varies:
            return self.sqnr_db
        return scoring.decibels(variation, self._noise)

    def worst_column(self) -> Part | None:
        """Finds the worst quantity, or group of features that is rounded away. Each has its own mean removed."""
        parts = (
            columns.part(group)
            for columns, group, kind in self._groups()
            if kind == "quantities" or (kind == "features" and columns.plain_db(group) < _ROUNDED_AWAY_DB)
        )
        return min(parts, key=lambda part: part.sqnr_db, default=None)

    def lost_to_the_scale(self, with_finer_steps: Callable[[], "Errors"]) -> Part | None:
        """Finds the worst features or scores that are lost here, and clearly not with finer steps for the output.

        The features of a deep, untrained network hardly vary anywhere, and that is no fault of the program's.
        """
        own = ((columns.part(group), kind) for columns, group, kind in self._groups())
        lost = {at: x for at, (x, kind) in enumerate(own) if kind in _LOST_DB and x.sqnr_db < _LOST_DB[kind]}
        finer = [columns.part(group) for columns, group, _ in with_finer_steps()._groups()] if lost else []
        blamed = (x for at, x in lost.items() if finer[at].sqnr_db >= max(x.sqnr_db, 0) + _CLEARLY_BETTER_DB)
        return min(blamed, key=lambda part: part.sqnr_db, default=None)

    def _groups(self) -> Iterator[tuple[Columns, Tensor, Kind]]:
        """Yields the groups of columns. They depend only on the float values, so all runs on the same samples agree."""
        for axis, (share, *sums), elements in self._slices.by_axis():
            means, powers, noises, zeros = (x / share for x in sums)
            variances = powers - means.square()
            signals = variances.where(variances > _FLOAT_NOISE * powers, powers)
            # A column that is mostly zero belongs to a ReLU that is mostly off.
            (judged,) = ((share * elements > _FEWEST_VALUES - 0.5) & (zeros <= 0.5)).nonzero().T
            if len(share) > 1 and len(judged):
                measured = means[judged], signals[judged], noises[judged]
                columns = Columns(axis, self._rank, len(share), self._sources.are_rectified, judged, *measured)
                yield from ((columns, group, kind) for group, kind in columns.groups())

    def parts(self) -> list[Part]:
        """Measures each tensor that is concatenated into the output, if there are several."""
        powers, noises = self._of_parts.tolist()
        return [
            Part(where=x.where, origin=x.origin, sqnr_db=scoring.decibels(powers[x.number], noises[x.number]))
            for x in self._sources.parts
            if powers[x.number]
        ]

    def samples(self) -> SampleErrors:
        """Counts the quiet samples that are lost to rounding, and the outliers that are lost to clipping."""
        elements, sums, powers, noises = torch.cat(self._samples, 1)
        mean = self._sum / max(self._elements, 1)
        deviations = powers - 2 * mean * sums + mean**2 * elements
        outliers = deviations / elements > _OUTLYING * deviations.sum() / elements.sum()
        return SampleErrors(
            elements=self._elements // max(len(elements), 1),
            lost=int(((powers > 0) & (noises > _LOST * powers)).sum()),
            outliers=int(outliers.sum()),
            lost_outliers=int((outliers & (noises > _LOST * deviations)).sum()),
        )

    def summary(self, name: str) -> OutputError:
        return OutputError(
            name=name,
            sqnr_db=self.sqnr_db,
            variation_db=self.variation_db,
            parts=self.parts(),
            column=self.worst_column(),
            samples=None if self._sources.are_probabilities else self.samples(),
        )
