"""An output's error as a user would judge it: about its variation, by part, by column and by sample.

One SQNR over a whole output is led by its largest values. An offset, a column of pixel coordinates or a few loud
samples then hide that everything else has been rounded away. The checks, the searches and the repair of outputs all
take their figures from here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qpipe.facts.numerics import OutputError, Part, SampleErrors
from qpipe.worker.analysis import batches, scoring
from qpipe.worker.analysis.sources import Sources
from qpipe.worker.frontend.data.series import Series

_FEWEST_VALUES = 4
"""Fewer say nothing of how much something varies."""
_FLOAT_NOISE = 1e-12
"""Of a value's square: a variance that float32 rounding alone could give."""
_FEW_COLUMNS = 32
"""So many are taken for separate quantities, and more for features, among which a faint one means little."""
_UNLIKE = 100
"""The ratio of variances from which columns are of unlike size."""
_DEAD = 1e-8
"""Of the largest variance among features."""
_FEWEST_SCORES = 3
_BALANCED = 0.1
"""The means of class scores reach at least this much as far to one side of zero as to the other."""
_LOST = 0.25
"""Of a sample's power. With so much noise, its error is half its size."""
_OUTLYING = 9
"""Of the variance. A sample that lies three deviations from the mean is a rare event, such as a fault or a peak."""


@dataclass(frozen=True)
class _Columns:
    """The slices along one axis that can be judged."""

    axis: int
    size: int
    indices: Tensor
    means: Tensor
    signals: Tensor
    noises: Tensor

    def groups(self) -> Iterator[Tensor]:
        """The places of those that are judged together: each by itself, or of many, all that are of like size."""
        if self.size <= _FEW_COLUMNS:
            yield from torch.arange(len(self.indices))[:, None]
            return
        signals, order = self.signals.sort()
        gaps = (signals[1:] > _UNLIKE * signals[:-1]).nonzero().flatten() + 1
        yield from (x for x in order.tensor_split(gaps) if self.signals[x].max() > _DEAD * signals[-1])

    def are_scores(self, group: Tensor) -> bool:
        """Class scores lie to both sides of zero, and mean something only against each other."""
        below, above = -float(self.means.min()), float(self.means.max())
        is_balanced = len(self.means) >= _FEWEST_SCORES and min(below, above) >= _BALANCED * max(below, above)
        return is_balanced and bool(_UNLIKE * self.signals[group].max() >= self.signals.max())

    def part(self, group: Tensor, rank: int) -> Part:
        first, *others = indices = sorted(self.indices[group].tolist())
        slices = [":"] * rank
        slices[self.axis] = f"{first}:{others[-1] + 1}" if others else str(first)
        if indices != list(range(first, first + len(indices))):
            slices[self.axis] = str([*indices[:3], *[...] * (len(indices) > 3)]).replace("Ellipsis", "...")
        sqnr = scoring.decibels(float(self.signals[group].sum()), float(self.noises[group].sum()))
        return Part(where=f"[{', '.join(slices)}]", origin=None, sqnr_db=sqnr)


class Errors:
    """Gathers those of one output, over any number of samples."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._slices = sources, batches.SliceMeans()
        self._elements = self._rank = 0
        self._sum = self._power = self._noise = 0.0
        self._samples = [torch.zeros(4, 0, dtype=torch.float64)]
        """For each: its number of elements, their sum, their power and their noise."""
        self._of_parts = torch.zeros(2, max((x.number for x in sources.parts), default=0) + 1, dtype=torch.float64)

    @classmethod
    def between(cls, expected: Series, actual: Series, output: int, sources: Sources) -> Self:
        errors = cls(sources)
        for pair in batches.of_output(output, expected, actual):
            errors.add(*pair)
        return errors

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """Axis 0 counts samples."""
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
        """The SQNR about the output's mean. It is the plain one for probabilities, and for a constant."""
        variation = self._power - self._sum**2 / max(self._elements, 1)
        if (
            self._sources.are_probabilities
            or self._elements < _FEWEST_VALUES
            or variation <= _FLOAT_NOISE * self._power
        ):
            return self.sqnr_db
        return scoring.decibels(variation, self._noise)

    def worst_column(self) -> Part | None:
        """Each is judged about its own mean, but for those that look like class scores."""
        parts = (
            columns.part(group, self._rank)
            for columns in self._columns()
            for group in columns.groups()
            if not columns.are_scores(group)
        )
        return min(parts, key=lambda part: part.sqnr_db, default=None)

    def scores(self) -> Part | None:
        """All the columns that look like class scores together, each about its own mean."""
        found = ((x, [group for group in x.groups() if x.are_scores(group)]) for x in self._columns())
        parts = (columns.part(torch.cat(groups), self._rank) for columns, groups in found if groups)
        return min(parts, key=lambda part: part.sqnr_db, default=None)

    def constant_scores(self) -> Part | None:
        """The same, if their error is more than all that they vary by. They may be quantities after all."""
        return part if (part := self.scores()) and part.sqnr_db < 0 else None

    def _columns(self) -> Iterator[_Columns]:
        for axis, (share, *sums), elements in self._slices.by_axis():
            means, powers, noises, zeros = (x / share for x in sums)
            variances = powers - means.square()
            signals = variances.where(variances > _FLOAT_NOISE * powers, powers)
            # A column that is mostly zero belongs to a ReLU that is mostly off.
            (judged,) = ((share * elements > _FEWEST_VALUES - 0.5) & (zeros <= 0.5)).nonzero().T
            if len(share) > 1 and len(judged):
                yield _Columns(axis, len(share), judged, means[judged], signals[judged], noises[judged])

    def parts(self) -> list[Part]:
        """The tensors that are concatenated into the output, if there are several."""
        powers, noises = self._of_parts.tolist()
        return [
            Part(where=x.where, origin=x.origin, sqnr_db=scoring.decibels(powers[x.number], noises[x.number]))
            for x in self._sources.parts
            if powers[x.number]
        ]

    def samples(self) -> SampleErrors:
        """Quiet ones are lost to rounding, and outliers to clipping."""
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
