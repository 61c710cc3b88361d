"""The passes that keep a front end for sound precise, and that make one kernel of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qpipe.worker.frontend import complex_numbers
from qpipe.worker.ir import floats, graphs, origins, spectra
from tests.passes import support
from tests.passes.support import M55, U55, assert_same_function, model, rewritten
from tests.support import zoo

EARLIER = ["dft-layer", "dynamic-range"]


@pytest.fixture(autouse=True)
def _as_captured(monkeypatch):
    def exported(*arguments, original=support.exported):
        complex_numbers.make_real(graph := original(*arguments))
        graph.recompile()
        return graph

    monkeypatch.setattr(support, "exported", exported)


def of_the_zoo(name, fix, target, earlier):
    samples = list(zoo("sounds").sounds(f"sounds:{name}", 8, 1))
    return rewritten(fix, getattr(zoo("sounds"), name)(), target, earlier=earlier, samples=samples)


def quantized(result):
    calls = (x for x in graphs.calls(result.module) if graphs.is_float(x) and not graphs.moves_data(x))
    return [origins.op_name(x) for x in calls if not floats.is_kept(x)]


@pytest.mark.parametrize(
    ("name", "left"),
    [
        *((name, "add log") for name in ("log_mel", "one_frame", "convolved")),
        ("emphasized", "clamp log10 mul"),
        ("filtered", "log1p"),
        ("convolved_twice", "add log2"),
        ("spectrogram", ""),
        ("mel_spectrogram", ""),
        ("mfcc", "clamp log10 mul sub amax sub max matmul"),
    ],
)
def test_a_front_end_becomes_one_call_however_it_is_written(name, left):
    result = of_the_zoo(name, "spectrogram", "standalone", EARLIER)
    calls = (x for x in graphs.calls(result.module) if graphs.is_float(x) and not graphs.moves_data(x))
    assert list(map(origins.op_name, calls)) == ["spectrogram", *left.split()]
    assert graphs.storage(graphs.source(graphs.calls(result.module, "spectrogram")[0])).op == "placeholder"
    assert not quantized(result)
    assert_same_function(result.old_outputs, result.new_outputs, 60)


def spectrum(x):
    return torch.fft.rfft(x.unfold(-1, 16, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: spectrum(x + 1e-4).abs() + 1e-9,
        lambda x: spectrum(x.clamp(-9, 9)).abs().clamp(max=1e4),
        lambda x: spectrum(F.pad(x, (4, 4), "replicate")).abs() ** 3,
        lambda x: spectrum(x.flip(-1)).real ** 2,
        lambda x: spectrum(x - x.mean()).abs().sum(-2),
        lambda x: spectrum(x * torch.linspace(1, 2, 40)).abs().diff(),
        lambda x: spectrum(x[:, 2:] - 0.5 * x[:, :-2]).abs() * torch.arange(3.0)[:, None],
        lambda x: (spectrum(x[:, 3:] * 2).abs() ** 2, spectrum(x.T.reshape(1, -1)).angle().cos()),
        lambda x: torch.fft.rfft(x[0, :22]).abs(),
    ],
)
def test_what_only_resembles_a_part_of_the_kernel_stays_outside_it(function):
    samples = [(torch.randn(2, 40, generator=torch.Generator().manual_seed(0)) * gain,) for gain in (0, 1e-3, 1e4)]
    result = rewritten("spectrogram", model(function, shape=(2, 40)), "standalone", earlier=EARLIER, samples=samples)
    assert "spectrogram" in result.after or result.declined
    for pair in zip(result.float_outputs, result.new_outputs, strict=True):
        assert_same_function(*([x] for x in pair), 80)


@pytest.mark.parametrize("size", [2, 7, 32, 37, 45, 64, 400, 512])
def test_two_products_are_the_transform(size):
    result = rewritten("fourier-transform", model(spectra.rfft, shape=(2, 3, size)), M55)
    assert "rfft" not in result.after and not quantized(result)
    assert_same_function(result.old_outputs, result.new_outputs, 120)


def test_a_dft_is_found_in_any_order_and_scale_and_learned_weights_are_left():
    torch.manual_seed(0)
    rows = torch.cat(zoo("sounds").dft_rows(64))[:, 0, :48].view(2, 33, 48).transpose(0, 1)[2:20].flatten(0, 1)
    layer = nn.Linear(48, 36)
    assert rewritten("dft-layer", support.layer(layer, (3, 48)), M55).after == ["linear"]
    layer.weight.data = rows * torch.randn(18, 1).repeat_interleave(2, 0)
    result = rewritten("dft-layer", support.layer(layer, (3, 48)), M55)
    assert "linear" not in result.after
    assert_same_function(result.old_outputs, result.new_outputs, 80)


def test_the_network_behind_a_front_end_is_quantized():
    assert quantized(of_the_zoo("spotter", "dynamic-range", M55, [])) == ["conv1d", "relu", "zeros", "gru", "linear"]


def test_learned_filters_stay_in_float_only_if_integers_would_lose_their_logarithm():
    assert quantized(rewritten("dynamic-range", zoo("sounds").log_power(), U55)) == ["conv1d"]
    tame = model(lambda a, x: torch.log(a(x) ** 2 + 1), nn.Linear(4, 4), shape=(8, 4))
    assert not rewritten("dynamic-range", tame, M55).notes


def test_a_layer_whose_rounding_does_no_harm_stays_in_integers():
    def levels(a, x):
        y = a(x)
        return torch.log(torch.exp(8 * y[:, :2]) + torch.exp(8 * y[:, 2:]))

    assert quantized(rewritten("dynamic-range", model(levels, nn.Linear(4, 4), shape=(8, 4)), M55)) == ["linear"]
