"""Tests the passes of the float graph: what each makes of a graph, that the function stays, and why it declines."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer

from qpipe.worker.ir import eager, graphs
from tests.passes.support import M55, U55, U85, assert_same_function, exported, layer, model, rewritten
from tests.support import slow, zoo

CASES, SPELLINGS, MISCOMPILED = zoo("cases"), zoo("spellings"), zoo("miscompiled")
MASK = torch.ones(6, 6).triu(1).bool()


def norm(**keys):
    layer = nn.BatchNorm2d(4, **keys)
    nn.init.normal_(layer.weight)
    return layer


def masked(value):
    return model(lambda x: x.masked_fill(MASK, value))


REWRITES = [
    ("batch-norm", layer(norm()), M55),
    ("batch-norm", layer(nn.BatchNorm1d(4), (2, 4)), U55),
    ("batch-norm", MISCOMPILED.norm_beside_a_skip(), "xnnpack"),
    ("both-branches", zoo("counting").branching(), "standalone"),
    ("broadcast-operand", model(lambda x: x * x[:, :1]), M55),
    ("canonical-op", model(lambda x: x.narrow(1, 1, 2)), U55),
    ("canonical-op", model(lambda x: x.movedim(1, 3)), U55),
    ("canonical-op", model(F.relu6), "xnnpack"),
    ("canonical-op", layer(nn.Hardtanh(0, 1)), "xnnpack"),
    ("canonical-op", model(lambda x: x.flip(1), shape=(1, 2, 3)), U55),
    ("computed-weight", CASES.computed_weight(), M55),
    ("functionalize", CASES.slice_assign(), M55),
    ("negative-index", model(lambda x: x[x[:, 0].argmax(0, True) - 3], shape=(4, 6)), "standalone"),
    ("pooling", layer(nn.AvgPool1d(2), (1, 4, 6)), U55),
    ("pooling", layer(nn.AdaptiveMaxPool2d(2)), U55),
    ("pooling", model(lambda x: x.mean(-1)), M55),
    ("same-padding", layer(nn.Conv2d(4, 4, 4, padding="same")), U55),
    ("scalar-select", masked(-3), U55),
    ("scalar-select", masked(-3), M55),
    ("shared-weight", MISCOMPILED.linear_twice(), "xnnpack"),
    ("softmax-axis", layer(nn.Softmax(1)), M55),
    ("wide-stride", layer(nn.AvgPool2d(6)), U55),
    ("wide-stride", layer(nn.MaxPool2d(4), (1, 4, 8, 8)), U55),
    ("pointwise-range", model(lambda x: 1 - x), M55),
]
LEFT_ALONE = [
    ("shared-weight", MISCOMPILED.linear_twice(), M55, (), None),
    ("batch-norm", layer(norm()), "xnnpack", (), None),
    ("batch-norm", layer(nn.Sequential(nn.Conv2d(4, 4, 1), norm())), M55, (), None),
    ("batch-norm", layer(norm(track_running_stats=False)), M55, (), "its statistics are not constants"),
    ("batch-norm", layer(norm()), M55, ["batch_norm"], "the spec keeps it in float"),
    ("broadcast-operand", model(lambda x: x * x[:, :1]), M55, ["mul"], "the spec keeps it in float"),
    ("canonical-op", model(torch.lgamma), U55, (), "it has no equivalent in operators that the quantizer knows"),
    ("canonical-op", model(lambda x: x.flip(1)), U85, (), None),
    ("canonical-op", model(lambda x: x.narrow(1, 1, 2)), "xnnpack", (), None),
    ("computed-weight", CASES.computed_weight(), U55, (), None),
    ("functionalize", CASES.residual_inplace(), M55, (), None),
    ("pooling", layer(nn.AdaptiveAvgPool2d(4)), M55, (), "its windows are not all of one size"),
    ("pooling", model(lambda x: x.mean((1, 3))), M55, (), "its axes are not adjacent"),
    ("pooling", layer(nn.AdaptiveMaxPool2d(2, return_indices=True)), M55, (), "its indices are used"),
    ("pooling", model(lambda x: x.mean(-1)), M55, ["mean"], "the spec keeps it in float"),
    ("pooling", model(lambda x: x.mean(-1)), U55, (), None),
    ("scalar-select", masked(-torch.inf), M55, (), "-inf has no code"),
    ("scalar-select", masked(-3), U85, (), None),
    ("softmax-axis", layer(nn.Softmax(1)), M55, ["softmax"], "the spec keeps it in float"),
    ("wide-stride", layer(nn.Conv2d(4, 4, 2, 4)), U55, (), "Vela splits this one itself"),
    ("wide-stride", layer(nn.AvgPool2d(6)), U55, ["avg_pool2d"], "the spec keeps it in float"),
    ("wide-stride", layer(nn.AvgPool2d(6)), U85, (), None),
]


def named(rows):
    return [pytest.param(*row, id=f"{row[0]} on {row[2]}") for row in rows]


@pytest.mark.parametrize(("name", "source", "target"), named(REWRITES))
def test_a_rewrite(name, source, target, snapshot):
    done = rewritten(name, source, target)
    assert done.notes
    assert done.golden == snapshot
    assert_same_function(done.old_outputs, done.new_outputs)


@pytest.mark.parametrize(("name", "source", "target", "kept", "why"), named(LEFT_ALONE))
def test_a_graph_that_is_left_alone(name, source, target, kept, why):
    done = rewritten(name, source, target, kept=kept)
    assert (done.after, done.notes, done.declined) == (done.before, [], [why] if why else [])


@pytest.mark.parametrize("target", [M55, U55])
@pytest.mark.parametrize("spellings", [slow("moves"), "activations"])
def test_other_spellings_keep_their_function(spellings, target):
    done = rewritten("canonical-op", getattr(SPELLINGS, spellings)(), target, earlier=["functionalize"])
    assert done.notes
    assert not {"narrow", "hstack", "roll", "rot90", "relu6", "clip"} & set(done.after)
    assert_same_function(done.old_outputs, done.new_outputs)


@pytest.mark.parametrize(
    ("name", "spellings", "target"),
    [
        ("computed-weight", "computed_weights", M55),
        ("functionalize", "writes_through_views", M55),
        ("functionalize", "streaming_state", M55),
        ("pointwise-range", "scalars", M55),
        ("same-padding", "named_padding", M55),
        ("wide-stride", "wide_strides", U55),
    ],
)
def test_each_variant_of_a_pattern_keeps_its_function(name, spellings, target):
    done = rewritten(name, getattr(SPELLINGS, spellings)(), target)
    assert done.notes
    assert_same_function(done.old_outputs, done.new_outputs)


def test_a_wide_stride_says_what_it_costs():
    assert rewritten("wide-stride", CASES.wide_stride_depthwise(), U55).notes == [
        "9.0 times the work, for a stride of [5, 5]"
    ]


def test_a_mask_is_as_shallow_as_its_leak_allows():
    def depth(leak):
        done = rewritten("large-mask", CASES.masked_softmax(), M55, leak=leak)
        assert max((x - y).abs().max() for (x,), (y,) in zip(done.old_outputs, done.new_outputs, strict=True)) <= leak
        return -graphs.calls(done.module, "masked_fill")[0].args[2]

    assert depth(0.01) < depth(1e-6) < 50


def test_the_mask_inside_attention_is_reached(snapshot):
    done = rewritten("large-mask", model(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)), U85)
    assert done.golden == snapshot
    assert_same_function(done.old_outputs, done.new_outputs, min_db=60)


@pytest.mark.parametrize("target", [M55, "xnnpack"])
@pytest.mark.parametrize(
    "name", ["tower_with_two_norms", "linear_with_one_norm", "norm_beside_a_skip", "two_norms_in_a_row"]
)
def test_the_quantizer_folds_batch_norms_rightly(name, target):
    def folded(module):
        return list(eager.run(prepare_pt2e(module, ComposableQuantizer([])), [inputs]))

    source = getattr(MISCOMPILED, name)
    right = list(eager.run(source()[0], [inputs := source()[1]]))
    assert_same_function(right, folded(rewritten("shared-weight", source(), target, earlier=["batch-norm"]).module))
    with pytest.raises(AssertionError):
        assert_same_function(right, folded(exported(*source())), min_db=30)


def test_a_norm_that_stays_in_float_is_kept_out_of_its_neighbour_too():
    done = rewritten("batch-norm", MISCOMPILED.norm_beside_a_skip(), M55, kept=["batch_norm"])
    assert "batch_norm" not in done.after
