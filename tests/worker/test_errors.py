"""An output's error about its mean, by column, by sample and by class, on made-up results."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

from qpipe.worker.analysis import classes
from qpipe.worker.analysis.errors import Errors
from qpipe.worker.analysis.output_sources import Sources
from qpipe.worker.frontend.data.series import Series
from tests.passes.support import exported, model

NUMBERS = itertools.count()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def series(values):
    return Series.write(Path(str(next(NUMBERS))), ([x] for x in values))


def with_one_scale(values):
    step = (values.max().clamp(min=0) - values.min().clamp(max=0)) / 255
    return (values / step).round() * step


def summary(values, sources=None):
    return Errors.between(series(values), series(with_one_scale(values)), 0, sources or Sources()).summary("y")


def test_an_offset_is_no_signal():
    error = summary(normal(50, 1, 1) * 40 + 101325)
    assert error.sqnr_db > 55
    assert error.judged_db < 0


@pytest.mark.parametrize(
    ("shape", "small", "where"),
    [
        ((1, 5), (0, 4), "[:, 4]"),
        ((1, 6, 3, 3), (0, 2), "[:, 2, :, :]"),
        ((1, 20, 5), (..., 0), "[:, :, 0]"),
        ((1, 84, 10), (0, slice(4, None)), "[:, 4:84, :]"),
        ((1, 100), (0, slice(4, None, 5)), "[:, [4, 9, 14, ...]]"),
    ],
)
def test_small_columns_are_named_along_any_axis(shape, small, where):
    gains = torch.full(shape, 100.0)
    gains[small] = 0.1
    error = summary(normal(40, *shape) * gains)
    assert error.judged_db > 20
    assert (error.column.where, error.column.sqnr_db < 3) == (where, True)


def test_a_column_is_judged_about_its_own_mean():
    error = summary(normal(40, 1, 2) * torch.tensor([0.2, 30]) + torch.tensor([1013, 500]))
    assert (error.column.where, error.column.sqnr_db < 3) == ("[:, 0]", True)


@pytest.mark.parametrize(
    "values",
    [
        normal(40, 1, 10) * 0.002 + torch.linspace(-1, 1, 10),
        (normal(200, 1, 8) - torch.tensor([3.0, *[0] * 7])).relu() * torch.tensor([0.01, *[1] * 7]),
        normal(40, 1, 256) * torch.logspace(0, -4, 256),
        normal(40, 1, 64) * torch.tensor([1e-7] * 8 + [1] * 56),
    ],
    ids=["class scores", "a ReLU that is off", "a spectrum", "dead features"],
)
def test_healthy_columns_are_not_held_against_an_output(values):
    column = summary(values).column
    assert column is None or column.sqnr_db > 20


def test_quiet_samples_are_counted_wherever_they_stand_and_silence_is_not():
    levels = torch.tensor([1.0] * 20 + [0] * 30 + [0.001] * 50).view(-1, 1, 1)
    values = normal(100, 1, 8) * levels
    assert summary(values).samples.lost == summary(values.flip(0)).samples.lost == 50


def test_rare_peaks_that_are_clipped_are_counted():
    values = torch.cat([normal(3000, 1, 1).clamp(-2, 2), torch.full((4, 1, 1), 6.0)]) + 37
    errors = Errors.between(series(values), series(values.clamp(35, 39)), 0, Sources())
    assert errors.variation_db > 15
    assert (errors.samples().outliers, errors.samples().lost_outliers) == (4, 4)


def test_sizes_may_vary():
    values = [normal(1, length, 3) * torch.tensor([100, 100, 0.1]) for length in (4, 9, 2, 9)]
    errors = Errors.between(series(values), series(x.round() for x in values), 0, Sources())
    assert errors.worst_column().where == "[:, :, 2]"


def sources_of(function):
    (found,) = Sources.of_outputs(exported(*model(function, nn.Linear(4, 4), shape=(1, 4))))
    return found


def test_probabilities_are_judged_as_they_are():
    sources = sources_of(lambda layer, x: layer(x).softmax(1).view(1, 2, 2))
    error = summary((normal(40, 1, 2, 2) * 0.001 + 0.25) * torch.tensor([1, 1e-5]), sources)
    assert (error.judged_db, error.column, error.samples) == (error.sqnr_db, None, None)


def test_only_the_quantities_of_a_concatenation_are_judged_by_column():
    sources = sources_of(lambda layer, x: nn.functional.pad(torch.cat([layer(x), x.sigmoid()], 1), (0, 1), value=-7))
    assert [part.where for part in sources.parts] == ["[:, 0:4]", "[:, 4:8]"]
    assert sources.quantities.tolist() == [[True] * 4 + [False] * 4 + [True]]


def scores_for(chosen, count=3):
    return series(nn.functional.one_hot(chosen, count)[:, None] + normal(len(chosen), 1, count) * 0.01)


LABELS = torch.tensor([0, 1] * 500 + [2] * 6)


@pytest.mark.parametrize("order", [torch.arange(1006), torch.arange(1006).flip(0)])
def test_a_rare_class_is_missed_with_labels_or_without(order):
    floats, actual = scores_for(LABELS[order]), scores_for(LABELS[order] % 2)
    for (lost,) in (classes.by_labels(floats, actual, series(LABELS[order])), classes.of_scores(floats, actual, 0)):
        assert (lost.label, lost.in_float, lost.found, lost.drop) == (2, 6, 0, 1)


def test_a_class_that_loses_no_more_than_the_others_is_not_lost():
    unlucky = torch.where(torch.arange(1006) % 7 < 3, (LABELS + 1) % 3, LABELS)
    assert not classes.by_labels(scores_for(LABELS), scores_for(unlucky), series(LABELS))


def test_a_class_that_only_wins_near_ties_is_not_lost():
    floats = normal(300, 1, 3) * torch.tensor([1, 1, 0])
    floats[:10] = torch.tensor([0, 0, 0.001])
    actual = floats + normal(300, 1, 3) * 0.01 - torch.tensor([0, 0, 0.05])
    assert not classes.of_scores(series(floats), series(actual), 0)


@pytest.mark.parametrize(("highest", "lost"), [(0, [1]), (1, [])])
def test_a_mask_is_missed_unless_rounding_could_tip_it(highest, lost):
    mask = torch.arange(400).view(100, 4) % 50 == 0
    bounds = Series.write(Path("bounds"), ([torch.zeros(4), x * float(highest)] for x in mask))
    assert [x.label for x in classes.of_choice(series(mask), bounds, 0)] == lost
