"""Scales pass through what they can and nothing else, and are kept where they gain."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from qpipe.worker.ir import eager
from qpipe.worker.ir.channels import FIXED, Channels
from tests.passes.support import M55, U55, assert_same_function, calibrated, exported, model, rewritten, sqnr
from tests.support import zoo


def trained(norm):
    for name, centre in ("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1):
        if (tensor := getattr(norm, name, None)) is not None:
            tensor.data.uniform_(centre - 0.4, centre + 0.4)
    return norm


def conv(inputs=8, outputs=8, **keys):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **keys)


def between(function, *parts, inputs=8):
    """Gives a function of some parts and of a convolution's result, which another convolution reads."""
    return model(lambda first, last, *rest: last(function(*rest[:-1], first(rest[-1]))), conv(4), conv(inputs), *parts)


def attend(value, x):
    tokens = x.flatten(2).mT
    queries = torch.ones(1, 2, 36, 4) * torch.arange(36.0).view(-1, 1) / 36
    values = value(tokens).view(1, 36, 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(queries, queries, values).transpose(1, 2).reshape(1, 6, 6, 8).movedim(-1, 1)


PASSING = {
    "relu": (lambda: between(F.relu), 8),
    "in place": (lambda: between(lambda x: F.leaky_relu_(x).relu_()), 8),
    "prelu": (lambda: between(lambda f, x: f(x), nn.PReLU(8)), 8),
    "pools": (lambda: between(lambda x: F.adaptive_avg_pool2d(F.max_pool2d(F.avg_pool2d(x, 2, 1), 2), 1)), 8),
    "a mean": (lambda: between(lambda x: x.mean(2)[:, :, None] + x.amax((2, 3), keepdim=True)), 8),
    "a resize": (lambda: between(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")), 8),
    "pads": (lambda: between(lambda x: F.pad(F.pad(x, (1, 0, 0, 1)), (1, 1, 1, 1), "reflect")), 8),
    "a residual sum": (lambda: between(lambda a, b, x: x + b(a(x).relu()), conv(), conv()), 16),
    "a constant for each channel": (lambda: between(lambda x: torch.arange(8.0).view(-1, 1, 1) - x * 3), 8),
    "a gate": (lambda: between(lambda g, x: g(x.mean((2, 3), True)).sigmoid() * x, conv()), 8),
    "a concatenation": (lambda: between(lambda a, x: torch.cat([x, a(x)], 1), conv(), inputs=16), 16),
    "a shuffle": (lambda: between(lambda x: x.view(1, 2, 4, 6, 6).transpose(1, 2).reshape(1, 8, 6, 6)), 8),
    "half of a split": (lambda: between(lambda x: torch.cat([(y := x.chunk(2, 1))[0].tanh(), y[1]], 1)), 4),
    "groups": (lambda: between(lambda a, b, x: b(a(x)), conv(groups=2), conv(8, 16, groups=8), inputs=16), 32),
    "transposed": (lambda: between(lambda a, x: a(x), nn.ConvTranspose2d(8, 12, 2, groups=2), inputs=12), 20),
    "a folded norm": (lambda: between(lambda n, x: n(x).relu(), trained(nn.BatchNorm2d(8))), 8),
    "a norm by itself": (lambda: between(lambda n, x: n(x.relu()), trained(nn.BatchNorm2d(8))), 16),
    "a group norm": (lambda: between(lambda n, x: n(x), trained(nn.GroupNorm(2, 8))), 8),
    "a layer norm": (lambda: between(lambda n, x: n(x.movedim(1, -1)).movedim(-1, 1), trained(nn.LayerNorm(8))), 8),
    "attention": (lambda: between(attend, nn.Linear(8, 8)), 16),
    "a flattening": (lambda: model(lambda a, b, x: b(a(x).relu().flatten(1)), conv(4), nn.Linear(288, 3)), 8),
}
"""Each has so many channels that can be scaled apart."""
BLOCKING = {
    "hardswish": lambda: between(F.hardswish),
    "a number": lambda: between(lambda x: x + 1),
    "a square": lambda: between(lambda x: x * x),
    "a divisor": lambda: between(lambda x: torch.ones(1) / (x.abs() + x.abs())),
    "rounding division": lambda: between(lambda x: torch.div(x, 0.1, rounding_mode="floor")),
    "a clamp to one side": lambda: between(lambda x: x.clamp(-1, 6)),
    "a pad of ones": lambda: between(lambda x: F.pad(x, (1, 1), value=1.0)),
    "a comparison": lambda: between(lambda x: x * (x > 0.5)),
    "an output": lambda: model(lambda a, b, x: (y := a(x), b(y)), conv(4), conv()),
    "an input": lambda: model(lambda a, b, x: b(a(x) + x), conv(4, 4), conv(4)),
    "a shared weight": lambda: between(lambda a, x: a(a(x)), conv()),
    "a norm without a gain": lambda: between(lambda x: F.layer_norm(x, [6])),
}


def rescaled_at_random(source):
    """Gives the number of free scales, and checks that any values of theirs keep the results."""
    module, samples = exported(*source), [source[1]]
    before, channels = list(eager.run(module, samples)), Channels(module, lambda _: True)
    scales = torch.randn(channels.count).exp()
    scales[FIXED] = 1
    channels.rescale(scales)
    module.recompile()
    assert_same_function(before, list(eager.run(module, samples)))
    return len({label for x in channels.labels.values() for label in x.flatten().tolist()} - {FIXED})


@pytest.mark.parametrize("name", PASSING)
def test_a_scale_passes(name):
    source, count = PASSING[name]
    assert rescaled_at_random(source()) == count


@pytest.mark.parametrize("name", BLOCKING)
def test_a_scale_stops(name):
    assert rescaled_at_random(BLOCKING[name]()) == 0


@pytest.mark.parametrize("mixing", [lambda x: x.sum(1, True).expand(1, 8, 6, 6), lambda x: x + x.roll(1, 1)])
def test_channels_that_are_mixed_share_one_scale(mixing):
    assert rescaled_at_random(between(mixing)) == 1


def test_state_keeps_its_values():
    def forward(s, x):
        s.last.copy_(y := s.first(x) + s.last)
        return s.second(y)

    module = zoo("cases").Net(forward, first=nn.Linear(4, 8), second=nn.Linear(8, 2), last=torch.zeros(1, 8))
    assert rescaled_at_random((module, (torch.randn(1, 4),))) == 0


def on_new_samples(source, target, *fixes):
    torch.manual_seed(1)
    calibration, new = ([(torch.randn_like(source[1][0]),) for _ in range(count)] for count in (32, 16))
    module, applied = calibrated(source, target, calibration, *fixes)
    return sqnr(convert_pt2e(module), source, new), applied


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1)], ids=str)
def test_uneven_channels_gain(activation):
    module, examples = zoo("blocks").uneven_relu()
    module[1] = activation
    if isinstance(activation, nn.ReLU6):  # the loud channels then reach the bound
        module[0].weight.data[2:] /= 8
        module[0].bias.data[2:] /= 8
        module[2].weight.data *= 8
    plain, equalized = (on_new_samples((module, examples), U55, *fixes)[0] for fixes in ([], ["equalization"]))
    assert equalized > max(plain + 8, 26)


def test_even_channels_are_left_alone():
    assert not on_new_samples(between(F.relu), U55, "equalization")[1]


def test_it_is_not_kept_unless_it_measures_better():
    result = rewritten("equalization", zoo("blocks").uneven_relu(), U55, samples=16, gain_db=60)
    assert (result.notes, len(result.declined)) == ([], 1)


def test_a_layer_in_float_keeps_its_channels():
    assert not rewritten("equalization", zoo("blocks").uneven_relu(), U55, kept=["relu"]).notes


@pytest.mark.parametrize("name", ["uneven_hardswish", "uneven_gelu"])
def test_without_16_bits_a_gate_lets_the_scales_pass_an_activation(name):
    source, others = getattr(zoo("blocks"), name)(), ("equalization", "pointwise-range")
    plain, gated = (on_new_samples(source, M55, *fixes, *others)[0] for fixes in ([], ["gated-activation"]))
    assert gated > max(plain + 10, 24)


@pytest.mark.parametrize("activation", [F.hardswish, F.silu, F.gelu, F.mish])
def test_a_gate_is_within_rounding_of_its_activation(activation):
    module, examples = zoo("blocks").uneven_hardswish()
    result = rewritten(
        "gated-activation",
        model(lambda a, b, x: b(activation(a(x))), module[0], module[2], shape=examples[0].shape),
        M55,
    )
    assert "mul" in result.after
    assert_same_function(result.old_outputs, result.new_outputs, 55)


def test_an_activation_of_even_channels_gets_no_gate():
    assert not rewritten("gated-activation", between(F.hardswish), M55).notes
