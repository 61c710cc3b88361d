"""Ranges that rest on few values are widened, as far as that helps on new samples."""

import math

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from qpipe.worker.ir import eager, qdq
from tests.passes.support import M55, calibrated, model


def converted(source, samples, *, widened=True, coded=False):
    module, changed = calibrated(source, M55, samples, *(["range-margin"] if widened else []), coded=coded)
    return convert_pt2e(module), changed


def draw(count, width=4):
    return [(torch.randn(1, width),) for _ in range(count)]


def noise(module, source, samples):
    pairs = zip(eager.run(module, samples), eager.run(source[0], samples), strict=True)
    return sum(float((x - y).square().sum()) for (x,), (y,) in pairs)


def test_it_lowers_the_error_on_new_samples():
    source = model(lambda linear, x: linear(x), nn.Linear(4, 3), shape=(1, 4))
    torch.manual_seed(0)
    calibration, new = draw(24), draw(500)
    plain, wide = (noise(converted(source, calibration, widened=x)[0], source, new) for x in (False, True))
    assert 10 * math.log10(plain / wide) > 6


def test_many_values_need_no_margin():
    source = model(lambda linear, x: linear(x), nn.Linear(256, 256), shape=(1, 256))
    assert not converted(source, draw(64, 256))[1]


def test_coded_inputs_and_outputs_keep_their_scales():
    source = model(lambda linear, x: linear(x), nn.Linear(4, 3), shape=(1, 4))
    assert not converted(source, draw(24), coded=True)[1]


@pytest.mark.parametrize("top", [1.0, 6.0])
def test_a_range_stays_within_the_clamp_that_is_fused_into_it(top):
    source = model(lambda linear, x: linear(x).clamp(0, top), nn.Linear(4, 3), shape=(1, 4))
    module, changed = converted(source, draw(24))
    low, high = qdq.encoding(qdq.quantizers(module)[-1]).range
    assert changed
    assert low == 0
    assert high <= top * 1.001
