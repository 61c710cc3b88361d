"""An addition that rounds once can be given TFLite's codes."""

import numpy as np
import pytest
import torch

from qpipe.worker.backends.tosa import rounding
from qpipe.worker.ir.integers import rescaled


@pytest.mark.parametrize(("value", "once", "twice"), [(6, 2, 2), (-6, -1, -2), (5, 1, 2), (-5, -1, -1), (4, 1, 1)])
def test_tflite_rounds_a_product_and_then_its_shift(value, once, twice):
    assert [int(rescaled(torch.tensor(value), 0.25, twice=x)) for x in (False, True)] == [once, twice]


def test_a_scale_is_found_for_nearly_every_addition_that_needs_another():
    rng, codes, needing, mended = np.random.default_rng(0), torch.arange(-128, 128), 0, 0
    for _ in range(300):
        (first, second, result), zero_points = rng.uniform(0.01, 0.1, 3), rng.integers(-128, 127, 3).tolist()
        factors, scale = np.array([first, second]) / (2 * max(first, second)), max(first, second) / 2**19 / result
        operands = (codes - zero_points[0])[:, None], codes - zero_points[1]
        theirs = sum(rescaled(x << 20, factor, twice=True) for x, factor in zip(operands, factors, strict=True))
        ours = sum(rescaled(x, factor * 2**20) for x, factor in zip(operands, factors, strict=True))
        found = rounding.scale_of_sum([*factors * 2**20, scale], zero_points)
        wanted, plain, got = (
            (x + zero_points[2]).clamp(-128, 127)
            for x in (rescaled(theirs, scale, twice=True), rescaled(ours, scale), rescaled(ours, found or scale))
        )
        assert not found or got.equal(wanted)
        needing, mended = needing + (not plain.equal(wanted)), mended + bool(found and not plain.equal(wanted))
    assert mended > 0.8 * needing > 0
