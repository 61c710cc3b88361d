"""Each optimization of a graph keeps its function, and from Q and DQ on, every code."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from qpipe.worker.ir import graphs
from tests.passes.support import M55, U55, assert_same_function, model, rewritten
from tests.support import slow, zoo

optimizable = zoo("optimizable")


def assert_same_codes(result):
    assert result.notes
    assert_same_function(result.old_outputs, result.new_outputs, min_db=200)


def normalizing(seed):
    """Makes a model with some arithmetic on its input, and a layer with any kind of padding."""
    rng, axes = random.Random(seed), seed % 3
    channels = rng.choice([1, 3, 4])
    shape = [1 if axes else 2, channels, *(rng.choice([5, 6, 8]) for _ in range(axes))]
    mean, std = torch.rand(channels, *[1] * axes), 1 + torch.rand(channels, *[1] * axes) / 2
    arithmetic = rng.choice([lambda x: (x / 2 - mean) / std, lambda x: x * std, lambda x: 1 - x * 0.5])
    if not axes:
        return model(lambda layer, x: layer(arithmetic(x)), nn.Linear(channels, 4), shape=shape), False
    own, pad = rng.choice([0, 0, 1]), rng.choice([None, None, "constant", "reflect"])
    kind = nn.Conv1d if axes == 1 else nn.Conv2d
    layer = kind(channels, 2 * channels, 3, rng.choice([1, 2]), own, groups=rng.choice([1, channels]), bias=seed % 2)

    def forward(layer, x):
        return layer(F.pad(arithmetic(x), (1, 2) * axes, pad) if pad else arithmetic(x))

    return model(forward, layer, shape=shape), bool(arithmetic(torch.zeros(shape)).any() and (own or pad == "constant"))


@pytest.mark.parametrize("seed", range(24))
def test_normalisation_is_exact_at_the_borders_too(seed):
    source, needs_a_layer = normalizing(seed)
    result = rewritten("input-normalization", source, U55)
    assert_same_function(result.old_outputs, result.new_outputs)
    assert not {"sub", "rsub", "mul", "div"}.intersection(result.after)
    assert sum(op in ("conv1d", "conv2d", "linear") for op in result.after) == 1 + needs_a_layer


@pytest.mark.parametrize(
    ("function", "kept", "why"),
    [
        (lambda x: x * torch.logspace(0, 2, 4), (), "its gains are too uneven for one scale of weights"),
        (lambda x: x * 2, ("mul",), "the spec keeps it in float"),
        (lambda x: x + torch.arange(3.0).view(3, 1), (), "it is not the same at every position"),
    ],
)
def test_normalisation_that_would_cost_precision_stays(function, kept, why):
    source = model(lambda layer, x: layer(function(x)), nn.Linear(4, 2), shape=(3, 4))
    result = rewritten("input-normalization", source, U55, kept=kept)
    assert (result.declined, result.after) == ([why], result.before)


@pytest.mark.parametrize("target", [M55, U55])
def test_dead_channels_go(target):
    result = rewritten("dead-channels", optimizable.pruned(), target)
    assert_same_codes(result)
    widths = [graphs.shape(node)[1] for node in graphs.calls(result.module, "conv2d", "linear")]
    assert widths[0] == widths[1] <= 20, "a constant that is near a tie stays"
    assert widths[2] <= 16
    assert widths[3] == 16


def test_a_constant_channel_stays_where_padding_makes_it_vary(snapshot):
    first, second = nn.Conv2d(4, 6, 1), nn.Conv2d(6, 4, 3, padding=1)
    first.weight.data[:3], first.bias.data[:3] = 0, torch.tensor([0.5, -0.5, -0.5])
    result = rewritten("dead-channels", model(lambda a, b, x: b(a(x).relu()), first, second), M55)
    assert_same_codes(result)
    assert result.notes == ["4 of 6 channels are left"]
    assert result.golden == snapshot


def test_channels_that_something_else_reads_stay():
    first = nn.Conv2d(4, 6, 1)
    first.weight.data[:3] = 0
    source = model(lambda a, b, x: (b(y := a(x).relu()), y), first, nn.Conv2d(6, 4, 1))
    assert not rewritten("dead-channels", source, M55).notes


def test_a_flattened_picture_keeps_its_channels_last(snapshot):
    result = rewritten("flatten-order", optimizable.flattened_picture(), M55)
    assert_same_codes(result)
    assert result.after == ["conv2d", "relu", "permute", "reshape", "linear"]
    assert result.golden == snapshot


def square(inputs=4, outputs=4, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, **{"padding": size // 2} | options)


@pytest.mark.parametrize(
    "source",
    [
        optimizable.causal(),
        slow(model(lambda a, b, x: b(a(x) + x), square(), square())),
        slow(model(lambda a, b, c, x: c(a(x).tanh() * b(x).sigmoid()), square(), square(), square())),
        slow(
            model(
                lambda a, b, c, x: c((y := a(x)) * b(F.avg_pool2d(y, 6)).sigmoid()), square(), square(size=1), square()
            )
        ),
    ],
)
def test_only_the_transposes_at_the_ends_stay(source, snapshot):
    result = rewritten("cancelled-transposes", source, M55, earlier=["broadcast-operand"])
    assert_same_codes(result)
    assert result.before.count("transpose") > result.after.count("transpose") == 2
    assert result.golden == snapshot


@pytest.mark.parametrize(
    ("channels", "amounts", "stride", "folds"),
    [(3, (0, 1, 0, 1), 2, True), slow(1, (1, 1, 2, 2), 1, True), slow(3, (2, 0, 0, 0), 1, False)],
)
def test_a_kernel_pads_what_it_can(channels, amounts, stride, folds, snapshot):
    layer = nn.Conv2d(channels, 4, 3, stride)
    result = rewritten(
        "kernel-padding", model(lambda a, x: a(F.pad(x, amounts)), layer, shape=(1, channels, 6, 8)), M55
    )
    assert_same_function(result.old_outputs, result.new_outputs, min_db=200)
    assert ("pad" in result.before, "pad" in result.after, bool(result.declined)) == (True, not folds, not folds)
    if folds:
        assert result.golden == snapshot


def tall(seed):
    rng = random.Random(seed)
    middle = square(24, 24, rng.choice([3, 5]), groups=rng.choice([1, 24]))
    parts = square(2, 24, stride=rng.choice([1, 2])), middle, square(24, 4, stride=2, padding=0)
    pool = rng.choice([lambda x: x, lambda x: F.max_pool2d(x, 2)])

    def forward(first, middle, last, x):
        y = first(x).relu()
        return last(F.pad(pool(middle(y).tanh() + y), (0, 1, 0, 1)))

    return model(forward, *parts, shape=(1, 2, rng.choice([62, 64, 96]), 32))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
def test_bands_of_rows_give_the_whole(seed):
    result = rewritten("row-tiling", tall(seed), M55, earlier=["cancelled-transposes"], samples=2)
    assert_same_codes(result)
    assert "cat" in result.after
