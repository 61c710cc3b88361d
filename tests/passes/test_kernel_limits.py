"""Each rewrite of a call that CMSIS-NN gets wrong, or is slow at, keeps every code, and leaves no such call."""

import pytest
import torch
from torch import nn

from qpipe.fixes import Context
from qpipe.worker.backends.cortex_m.passes._calls import needing, of
from qpipe.worker.ir import graphs
from tests.passes.support import M55, assert_same_function, rewritten
from tests.support import slow, zoo

M4, MODELS = "cortex-m4", zoo("kernel_limits")


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("extremum-broadcast", "ceiling_by_channel", M4),
        ("transposed-padding", "cropping_deconvolution", M4),
        ("transposed-padding", "sparse_deconvolution", M55),
        ("transposed-padding", "deep_cropping_deconvolution", M4),
        ("transposed-padding", "doubling_deconvolution", M4),
        ("long-softmax", "long_softmax", M55),
        ("long-axis", "long_depthwise", M4),
        slow("long-axis", "long_column", M4),
        slow("long-axis", "long_deconvolution", M4),
        ("matrix-transpose", "wide_matrix", M55),
        slow("matrix-transpose", "wide_matrices", M55),
        ("depthwise-padding", "tall_padding", M4),
        ("row-convolution", "dilated_pointwise", M55),
    ],
)
def test_a_call_is_brought_within_the_limit(name, source, target, snapshot):
    done = rewritten(name, getattr(MODELS, source)(), target)
    context = Context(frozenset({"mve" if target == M55 else "dsp"}), frozenset(), tuple, bool)
    assert (len(done.notes), list(needing(name, done.module, context))) == (1, [])
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot


@pytest.mark.parametrize(
    ("name", "layer", "shape"),
    [
        ("transposed-padding", nn.ConvTranspose2d(4, 3, 4, 2, 2), (1, 4, 5, 5)),
        ("matrix-transpose", MODELS.wide_matrix()[0], (8, 9400)),
        ("long-softmax", nn.Softmax(-1), (2, 511)),
        ("single-channel", nn.Conv2d(1, 8, 3), (1, 1, 6, 6)),
        ("single-channel", nn.Conv2d(2, 64, 3, groups=2), (1, 2, 6, 6)),
        ("few-pixels", nn.Conv2d(8, 4, 1), (1, 8, 2, 2)),
    ],
)
def test_a_call_that_is_right_and_quick_stays(name, layer, shape):
    done = rewritten(name, (layer, (torch.randn(shape),)), M4)
    assert (done.notes, done.after) == ([], done.before)


@pytest.mark.parametrize(
    ("name", "layer", "shape"),
    [
        ("single-channel", nn.Conv2d(1, 32, (5, 3), 2, (2, 1)), (1, 1, 9, 8)),
        ("single-channel", nn.Conv1d(1, 6, 5, bias=False), (1, 1, 20)),
        ("few-pixels", nn.Conv2d(32, 5, 1), (1, 32, 1, 1)),
    ],
)
def test_a_convolution_goes_to_the_general_kernel_with_the_same_codes(name, layer, shape, snapshot):
    done = rewritten(name, (layer, (torch.randn(shape),)), M4)
    (node,) = graphs.calls(done.module, "quantized_conv2d_nhwc")
    assert len(done.notes) == 1
    assert not of(node, Context(frozenset({"dsp"}), frozenset(), tuple, bool)).is_pointwise
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot
