"""Each repair of a call that CMSIS-NN gets wrong keeps every code, and leaves no such call."""

import pytest

from qpipe.fixes import Context
from qpipe.worker.passes.repairs.cmsis._calls import needing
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
        ("long-axis", "long_depthwise", M4),
        slow("long-axis", "long_column", M4),
        slow("long-axis", "long_deconvolution", M4),
        ("matrix-transpose", "wide_matrix", M55),
        slow("matrix-transpose", "wide_matrices", M55),
        ("depthwise-padding", "tall_padding", M4),
        ("row-convolution", "dilated_pointwise", M55),
    ],
)
def test_a_call_is_brought_within_the_limit(name, source, target):
    done = rewritten(name, getattr(MODELS, source)(), target)
    context = Context(frozenset({"mve" if target == M55 else "dsp"}), frozenset(), tuple, bool)
    assert (len(done.notes), list(needing(name, done.module, context))) == (1, [])
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)


@pytest.mark.parametrize(
    ("name", "source"), [("transposed-padding", "doubling_deconvolution"), ("matrix-transpose", "wide_matrix")]
)
def test_a_call_within_the_limit_stays(name, source):
    done = rewritten(name, getattr(MODELS, source)(), M4)
    assert (done.notes, done.after) == ([], done.before)
