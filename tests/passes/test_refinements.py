"""Each refinement gains on new samples where its pattern occurs, and leaves other graphs alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from qpipe.worker.ir import graphs, qdq, rewrite, state
from tests.passes.support import M55, U55, assert_same_function, calibrated, model, rewritten, sqnr
from tests.support import zoo


def normal(source, count):
    return [(torch.randn_like(source[1][0]),) for _ in range(count)]


def gain(fix, source, target, draw=normal, **keys):
    torch.manual_seed(1)
    calibration, new = draw(source, 32), draw(source, 16)
    plain, refined = (convert_pt2e(calibrated(source, target, calibration, *fixes, **keys)[0]) for fixes in ([], [fix]))
    return sqnr(refined, source, new) - sqnr(plain, source, new)


def acts(fix, source, target, draw=normal, **keys):
    return bool(calibrated(source, target, draw(source, 32), fix, **keys)[1])


def mostly_negative():
    layer = nn.Conv2d(4, 4, 1)
    nn.init.eye_(layer.weight[:, :, 0, 0])
    nn.init.constant_(layer.bias, -2)
    return layer


CLAMPED = {
    "a sum": lambda conv, x: (conv(x) + x).relu(),
    "a max pool": lambda conv, x: functional.max_pool2d(conv(x), 2).relu(),
    "a concatenation": lambda conv, x: torch.cat([conv(x), conv(-x)], 1).relu(),
    "a reshape": lambda conv, x: functional.relu6(conv(x).flatten(1)),
}


@pytest.mark.parametrize("name", CLAMPED)
def test_no_code_is_spent_on_what_a_later_clamp_drops(name):
    source = model(CLAMPED[name], layer := mostly_negative())
    layer.bias.data[0] = -30
    module = convert_pt2e(calibrated(source, U55, normal(source, 32), "clamped-range")[0])
    assert qdq.encoding(qdq.quantizers(module)[-1]).range[0] == 0
    assert gain("clamped-range", source, U55) > 1


def test_a_range_stays_signed_for_another_reader_and_for_firmware():
    def both(conv, x):
        return (total := conv(x) + x).relu(), total.tanh()

    assert not acts("clamped-range", model(both, mostly_negative()), U55)
    assert not acts("clamped-range", model(CLAMPED["a sum"], mostly_negative()), U55, coded=True)


POOLS = {
    "adaptive": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "mean": lambda x: x.mean((2, 3)),
    "windows": lambda x: functional.avg_pool2d(x, 8),
}


@pytest.mark.parametrize("target", [M55, U55])
@pytest.mark.parametrize("name", POOLS)
def test_a_pool_of_sparse_peaks_gets_a_scale_of_its_own(name, target):
    source = model(lambda conv, x: POOLS[name](conv(x).relu()), mostly_negative(), shape=(1, 4, 16, 16))
    result = rewritten("pool-range", source, target)
    assert not {"adaptive_avg_pool2d", "avg_pool2d", "mean"} & set(result.after)
    assert_same_function(result.old_outputs, result.new_outputs)
    if name != "mean":  # which the NPU rescales by itself, and another pass makes a pool for Cortex-M
        assert gain("pool-range", source, target) > 5


@pytest.mark.parametrize("target", [M55, U55])
def test_so_does_a_pool_that_is_too_long_for_a_kernel(target, snapshot):
    source = model(lambda conv, x: POOLS["adaptive"](conv(x).relu()), mostly_negative(), shape=(1, 4, 100, 3))
    result = rewritten("pool-range", source, target)
    assert "linear" in result.after
    assert_same_function(result.old_outputs, result.new_outputs)
    assert gain("pool-range", source, target) > 5
    assert result.golden == snapshot


def test_a_pool_that_loses_little_stays_a_pool():
    source = model(lambda x: functional.avg_pool2d(x, 2))
    assert not acts("pool-range", source, U55)
    peaks = model(lambda conv, x: POOLS["adaptive"](conv(x).relu()), mostly_negative(), shape=(1, 4, 16, 16))
    assert not acts("pool-range", peaks, U55, scheme="a16w8")
    assert not acts("pool-range", peaks, U55, coded=True)


def uneven_rows(shape, large=50):
    """The second layer undoes the first one's large row, as after a folded batch norm."""
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 8)
    with torch.no_grad():
        first.weight[0] = 0
        first.weight[0, 0] = large / 8
        second.weight[:, 0] = 0
    quiet = torch.ones(64).index_fill(0, torch.tensor(0), 1 / large)
    return model(lambda a, b, x: b(a(x * quiet)), first, second, shape=shape)


@pytest.mark.parametrize("shape", [(1, 64), (1, 3, 64)])
def test_a_linear_layer_with_uneven_rows_gets_a_scale_for_each(shape, snapshot):
    result = rewritten("channel-scales", uneven_rows(shape), M55)
    assert [x for x in result.after if x in ("conv2d", "linear")] == ["conv2d", "linear"]
    assert_same_function(result.old_outputs, result.new_outputs)
    assert gain("channel-scales", uneven_rows(shape), M55) > 6
    assert result.golden == snapshot


def test_even_rows_and_a_spec_that_wants_one_scale_keep_the_linear_kernel():
    assert not acts("channel-scales", uneven_rows((1, 64), large=1), M55)
    assert not acts("channel-scales", uneven_rows((1, 64)), M55, per_channel=False)


def on_grid(step, low, high):
    return lambda source, count: [(torch.randint(low, high + 1, source[1][0].shape) * step,) for _ in range(count)]


@pytest.mark.parametrize(("step", "low", "high"), [(1 / 255, 0, 255), (0.58, -200, 30), (2.0, -40, 40), (0.1, 20, 99)])
def test_an_input_on_a_grid_is_quantized_without_loss(step, low, high):
    source, draw = model(lambda conv, x: conv(x), nn.Conv2d(4, 4, 1)), on_grid(step, low, high)
    module = convert_pt2e(calibrated(source, M55, samples := draw(source, 32), "input-grid")[0])
    (first,) = (x for x in qdq.quantizers(module) if graphs.source(x).op == "placeholder")
    encoding = qdq.encoding(first)
    assert torch.allclose(encoding.decode(encoding.encode(samples[0][0])), samples[0][0], atol=step / 100)


def test_other_inputs_keep_the_observers_scale():
    source = model(lambda conv, x: conv(x), nn.Conv2d(4, 4, 1))
    assert not acts("input-grid", source, M55)
    assert not acts("input-grid", source, M55, on_grid(1.0, 0, 400))
    assert not acts("input-grid", source, M55, on_grid(1.0, 0, 3))
    assert not acts("input-grid", source, M55, on_grid(0.5, -40, 40), coded=True)


def test_a_small_factor_keeps_its_precision_in_16_bits():
    source = model(lambda norm, x: norm(x), nn.LayerNorm(384), shape=(1, 4, 384))
    assert gain("small-factors", source, U55, scheme="a16w8") > 6
    assert not acts("small-factors", source, U55)
    assert not acts("small-factors", model(lambda x: x / 64), U55, scheme="a16w8")


def with_loud_token(norm, peak=150):
    offset = torch.zeros(1, 8, 64)
    offset[0, 0, 3] = peak
    return model(lambda norm, x: norm(x + offset), norm, shape=(1, 8, 64))


@pytest.mark.parametrize("norm", [nn.LayerNorm(64), nn.RMSNorm(64), nn.LayerNorm(64, elementwise_affine=False)])
def test_a_norm_of_uneven_tokens_is_the_same_function_of_even_ones(norm, snapshot):
    result = rewritten("token-scales", with_loud_token(norm), U55, scheme="a16w8")
    assert "amax" in result.after
    assert_same_function(result.old_outputs, result.new_outputs, min_db=80)
    assert result.golden == snapshot


@pytest.mark.parametrize("eps", [1e-5, 0.1])
def test_a_loud_token_no_longer_spoils_the_others(eps):
    assert gain("token-scales", with_loud_token(nn.LayerNorm(64, eps=eps)), U55, scheme="a16w8") > 6


def test_even_tokens_and_8_bits_keep_the_plain_norm():
    assert not acts("token-scales", with_loud_token(nn.LayerNorm(64), peak=5), U55, scheme="a16w8")
    assert not acts("token-scales", with_loud_token(nn.LayerNorm(64)), U55)


@pytest.mark.parametrize("norm", [nn.LayerNorm(64, eps=0.1), nn.RMSNorm(64, eps=0.1)])
def test_an_epsilon_that_matters_is_scaled_with_its_token(norm):
    result = rewritten("token-scales", with_loud_token(norm), U55, scheme="a16w8")
    assert "amax" in result.after
    assert_same_function(result.old_outputs, result.new_outputs)


def test_state_is_read_with_the_encoding_that_it_was_written_with():
    def step(s, x):
        s.last.copy_(y := s.l(torch.cat([s.last, x], 1)))
        return y

    def encodings(*fixes):
        torch.manual_seed(0)
        source = zoo("cases").Net(step, l=nn.Linear(12, 4), last=torch.zeros(1, 4)), (torch.randn(1, 8),)
        fixes = "state-read", *fixes
        rewrite.fill_values(module := convert_pt2e(calibrated(source, M55, normal(source, 32), *fixes)[0]))
        (kept,) = state.buffers(module).values()
        around = (*kept.values, *(user for read in kept.reads for user in read.users))
        return {qdq.encoding(node) for node in around if qdq.has_encoding(node)}

    assert (len(encodings()), len(encodings("state-range"))) == (2, 1)
