"""Recovery, from a calibrated graph to a converted one."""

import copy
import math
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from qpipe.worker.analysis import ranking, scoring
from qpipe.worker.analysis.fidelity import Split
from qpipe.worker.ir import eager, graphs, products, qdq
from qpipe.worker.quantize import unfolded, weights
from qpipe.worker.quantize.recovery import lockstep, rounding, stored
from qpipe.worker.quantize.simulation import Simulation, fake_quantize
from tests.passes.support import U85, calibrated, exported, model, sqnr

LAYERS = {
    "linear": (lambda: nn.Linear(24, 12), (1, 24)),
    "tokens": (lambda: nn.Linear(24, 12, bias=False), (1, 5, 24)),
    "conv1d": (lambda: nn.Conv1d(6, 8, 3, dilation=2, padding=2), (1, 6, 20)),
    "conv2d": (lambda: nn.Conv2d(6, 8, (3, 2), (2, 1), 1), (1, 6, 8, 8)),
    "dilated": (lambda: nn.Conv2d(6, 8, (2, 3), (1, 2), (0, 3), (3, 2)), (1, 6, 9, 8)),
    "grouped": (lambda: nn.Conv2d(6, 9, 3, groups=3), (2, 6, 8, 8)),
    "depthwise": (lambda: nn.Conv2d(6, 12, 3, padding=1, groups=6), (1, 6, 8, 8)),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2), (1, 4, 4, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 8, 3, 2, 1, 1), (1, 6, 6, 6)),
    "grouped transposed": (lambda: nn.ConvTranspose2d(6, 9, 3, groups=3), (1, 6, 6, 6)),
}


def single(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    return model(lambda layer, x: layer(x), make(), shape=shape)


def correlated(source, count, seed):
    """Recovery gains by what inputs have in common."""
    generator, shape = torch.Generator().manual_seed(seed), source[1][0].shape
    return [((-1) ** at + 0.3 * torch.rand(shape, generator=generator),) for at in range(count)]


class Quantized:
    def __init__(self, source, bits, *fixes, per_channel=True, count=48):
        self.samples = correlated(source, count, 1)
        saved = graphs.export(
            unfolded.convert(calibrated(source, U85, self.samples, *fixes, per_channel=per_channel)[0])
        )
        self.module, self.shipped = graphs.unlift(saved), copy.deepcopy(graphs.unlift(saved))
        self.weights, self.shipped_weights = (weights.settle(x, lambda _: bits) for x in (self.module, self.shipped))
        fake_quantize(self.module)
        self.exact, self.rounded = (Simulation(self.module, weights=x, activations=x) for x in (False, True))

    def recover(self):
        results = lockstep.recover(
            self.weights, self.exact, self.rounded, self.samples.__iter__, range(len(self.samples))
        )
        stored.save(self.weights, dict(results), Path())
        stored.restore(self.shipped_weights, Path())
        return self

    def converted(self):
        unfolded.fold(self.shipped)
        return self.shipped


def weight_codes(converted):
    stored_codes = (graphs.source(x) for x in graphs.calls(converted) if qdq.is_dequantize(x))
    values = (graphs.attribute(converted, x) for x in stored_codes if x.op == "get_attr")
    return [x for x in values if x.dtype == torch.int8]


def gain(source, bits, *fixes, **keys):
    new = correlated(source, 32, 2)
    nearest, recovered = Quantized(source, bits, *fixes, **keys), Quantized(source, bits, *fixes, **keys).recover()
    return sqnr(recovered.converted(), source, new) - sqnr(nearest.converted(), source, new)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_its_matrices_times_its_patches(name):
    module, (x,) = single(name)
    (call,), weight = graphs.calls(exported(module, (x,)), *products.NAMES), module.parts[0].weight
    matrices = products.as_matrices(call, weight)
    assert torch.equal(products.as_weight(call, matrices, weight), weight)
    assert torch.allclose(matrices @ products.patches(call, weight, x), products.results(call, weight, x), atol=1e-5)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer_gains_on_new_samples(name, per_channel):
    assert gain(single(name), 4, "transposed-convolution", per_channel=per_channel) > 4


@pytest.mark.parametrize("bits", [2, 3, 5, 8])
def test_codes_keep_to_their_bits_and_the_simulation_is_the_converted_graph(bits):
    source = model(lambda a, b, x: b(a(x).relu()), nn.Conv2d(4, 8, 3), nn.Conv2d(8, 4, 1))
    work, new = Quantized(source, bits).recover(), correlated(source, 8, 2)
    simulated = [work.rounded.results(values) for values in work.rounded.run(new, range(8))]
    converted = work.converted()
    assert [int(x.abs().max()) for x in weight_codes(converted)] == [2 ** (bits - 1) - 1] * 2
    assert min(scoring.sqnr_per_output(simulated, eager.run(converted, new))) > 55


def test_a_shared_weight_stays_one_and_is_fitted_to_all_its_calls():
    torch.manual_seed(0)
    source = model(lambda layer, x: layer(layer(x).tanh()), nn.Linear(24, 24), shape=(1, 4, 24))
    work = Quantized(source, 4, "shared-weight").recover()
    first, *others = weight_codes(work.converted())
    assert [len(weight.calls) for weight in work.weights] == [2]
    assert all(torch.equal(first, other) for other in others)
    assert gain(source, 4, "shared-weight") > 3


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(24, 24), nn.Linear(24, 8)
        self.register_buffer("state", torch.zeros(1, 24))

    def forward(self, x):
        self.state.copy_(state := 0.8 * self.state + self.first(x))
        return self.second(state)


def test_a_model_with_state_gains():
    torch.manual_seed(0)
    assert gain((Remembering().eval(), (torch.randn(1, 24),)), 4, "state-read") > 4


def test_a_weight_that_only_reaches_the_state_is_ranked_by_that():
    class Delayed(Remembering):
        def forward(self, x):
            result = self.second(self.state)
            self.state.copy_(self.first(x + self.state).tanh())
            return result

    work = Quantized((Delayed().eval(), (torch.randn(1, 24),)), 8, "state-read")
    options = {weight: {4: rounding.nearest(weight, 4)} for weight in work.weights}
    simulation = Simulation(work.module, weights=False, activations=False)
    noises = ranking.measure(simulation, {}, options, work.samples.__iter__, range(8))
    assert [0 < noise[4] < 0.1 for noise in noises.of_weights.values()] == [True, True]


def test_both_weights_of_an_unrolled_layer_are_recovered_though_its_first_state_is_constant():
    source = model(lambda rnn, x: rnn(x)[0], nn.GRU(8, 8), shape=(3, 1, 8))
    work = Quantized(source, 4, "recurrent-layer")
    recovered = dict(lockstep.recover(work.weights, work.exact, work.rounded, work.samples.__iter__, range(48)))
    assert len(recovered) == len(work.weights) >= 2


@pytest.mark.parametrize("value", [0.0, 0.3, 77.7])
def test_channels_that_never_vary_are_recovered_too(value):
    first = nn.Conv2d(4, 6, 1)
    first.weight.data[:3], first.bias.data[:3] = 0, value
    source = model(lambda a, b, x: b(a(x)), first, nn.Conv2d(6, 6, 3, groups=6))
    assert gain(source, 4) > 0


def test_it_is_deterministic():
    first, second = (weight_codes(Quantized(single("conv2d"), 3).recover().converted()) for _ in range(2))
    assert torch.equal(first[0], second[0])


def test_no_sample_stays_in_memory(monkeypatch):
    monkeypatch.setattr("qpipe.worker.process.share.cores", 1)  # with two, a few more wait for a thread
    source = model(lambda a, b, x: b(a(x).relu()), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), shape=(1, 4, 32, 32))
    work = Quantized(source, 4, count=2)

    def most_tensors(count):
        alive, most = weakref.WeakSet(), 0
        advance = work.exact.advance

        def watched(values, *arguments):
            nonlocal most
            advance(values, *arguments)
            alive.update(x.untyped_storage() for x in values.values())
            most = max(most, len(alive))

        with mock.patch.object(work.exact, "advance", watched):
            dict(
                lockstep.recover(work.weights, work.exact, work.rounded, lambda: iter(work.samples * 50), range(count))
            )
        return most

    assert most_tensors(100) == most_tensors(10) > 0


@pytest.mark.parametrize("count", [1, 2, 5, 100, 5000])
def test_samples_for_judging_are_not_fitted_to_unless_there_is_only_one(count):
    split = Split.of(count)
    assert 0 < len(split.judging) <= len(split.fitting) <= 192
    assert set(split.fitting).isdisjoint(split.judging) == (count > 1)
    assert 0.9 * count - 1 <= max(*split.fitting, *split.judging) < count, "they come from all over"


def test_the_ranking_predicts_what_each_weight_loses():
    torch.manual_seed(0)
    layers = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 16)
    source = model(lambda a, b, c, x: c(a(x).relu() + 0.05 * b(x)), *layers, shape=(1, 8, 32))
    work = Quantized(source, 8, count=64)
    options = {weight: {4: rounding.nearest(weight, 4)} for weight in work.weights}
    exact = list(eager.run(exported(*source), work.samples))
    noises = ranking.measure(
        Simulation(work.module, weights=False, activations=False), {}, options, work.samples.__iter__, range(64)
    )
    for weight in work.weights:
        alone = Simulation(work.module, weights=False, activations=False)
        alone.constants |= dict.fromkeys(weight.places, options[weight][4].value)
        (measured,) = scoring.sqnr_per_output(exact, map(alone.results, alone.run(work.samples, range(64))))
        assert -10 * math.log10(noises.of_weights[weight][4]) == pytest.approx(measured, abs=2)
