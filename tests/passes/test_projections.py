"""Checks the passes that move attention's splits and constant factors into the layers before them."""

import pytest
import torch
from torch import nn

from tests.passes.support import U85, assert_same_function, model, rewritten


def projected(function, outputs=24):
    return model(lambda layer, x: tuple(y.tanh() for y in function(layer(x))), nn.Linear(4, outputs), shape=(2, 5, 4))


SPLITS = {
    "timm": lambda y: y.reshape(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0),
    "by index": lambda y: [(z := y.reshape(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4))[0], z[1].mT, z[2]],
    "interleaved heads": lambda y: y.view(2, 5, 2, 12).transpose(1, 2).chunk(3, -1),
    "heads joined with the batch": lambda y: [x.view(2, 5, 2, 4).transpose(1, 2).flatten(0, 1) for x in y.chunk(3, -1)],
    "unlike widths": lambda y: y.view(2, 5, 2, 12).permute(0, 2, 1, 3).split([2, 2, 8], 3),
}


@pytest.mark.parametrize("name", SPLITS)
def test_each_part_gets_a_layer(name):
    result = rewritten("split-projection", projected(SPLITS[name]), U85)
    assert (result.after.count("linear"), result.after.count("permute")) == (3, 3)
    assert_same_function(result.old_outputs, result.new_outputs)


WHOLE = {
    "no transpose": lambda y: y.chunk(3, -1),
    "parts of the rows": lambda y: y.mT.chunk(2, 0),
    "parts that overlap": lambda y: [y.mT[:, :16], y.mT[:, 8:]],
    "read whole too": lambda y: [y, *y.mT.chunk(2, 1)],
    "reversed": lambda y: y.mT.flip(2).chunk(2, 1),
}


@pytest.mark.parametrize("name", WHOLE)
def test_another_layer_stays_whole(name):
    assert not rewritten("split-projection", projected(WHOLE[name]), U85).notes


def test_multihead_attention_loses_its_split_and_its_factor():
    source = model(lambda f, x: f(x, x, x, need_weights=False)[0], nn.MultiheadAttention(8, 2), shape=(5, 1, 8))
    result = rewritten("folded-gain", source, U85, earlier=["attention", "split-projection"])
    assert (result.after.count("linear"), "mul" in result.after) == (4, False)
    assert_same_function(result.float_outputs, result.new_outputs)


GAIN = torch.linspace(-2, 2, 6)
GAINS = {
    "a number": (lambda y: y * 0.25, True),
    "a divisor": (lambda y: y / (GAIN + 3), True),
    "on the left, past a transpose": (lambda y: GAIN[:, None] * y.mT, True),
    "one for each token": (lambda y: y * GAIN[:5, None], False),
    "a dividend": (lambda y: GAIN / y, False),
    "one that adds an axis": (lambda y: y * GAIN.expand(3, 1, 1, 6), False),
    "another reader": (lambda y: y * GAIN + y, False),
}


@pytest.mark.parametrize("name", GAINS)
def test_a_factor_for_each_channel_is_folded(name):
    function, is_folded = GAINS[name]
    result = rewritten("folded-gain", projected(lambda y: [function(y)], 6), U85)
    assert bool(result.notes) == is_folded
    assert_same_function(result.old_outputs, result.new_outputs)


def test_a_shared_weight_keeps_its_factor_outside():
    source = model(lambda layer, x: layer(layer(x) * 2), nn.Linear(4, 4), shape=(1, 4))
    assert not rewritten("folded-gain", source, U85).notes
