"""Tests the passes from the observers on. A graph that one has repaired is compared with the float model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qpipe.worker.ir import graphs, patterns, qdq, state
from tests.passes.support import M55, U55, U85, assert_same_function, model, rewritten
from tests.support import zoo

CASES, FAULTS = zoo("cases"), zoo("faults")


@pytest.mark.parametrize(
    ("name", "source", "target", "keys"),
    [
        ("fixed-scale", CASES.softmax_cat, M55, {}),
        ("state-read", CASES.running_state, M55, {}),
        ("small-values", CASES.quiet_mlp, U85, {"scheme": "a16w8"}),
        ("integer-clamp", CASES.relu_after_view, M55, {}),
    ],
)
def test_a_wrong_graph_becomes_right(name, source, target, keys, snapshot):
    done = rewritten(name, source(), target, **keys)
    with pytest.raises(AssertionError):
        assert_same_function(done.float_outputs, done.old_outputs, min_db=24)
    assert_same_function(done.float_outputs, done.new_outputs, min_db=24)
    assert done.golden == snapshot


def test_an_activation_gets_a_q_that_changes_no_code(snapshot):
    done = rewritten("requantize-activation", CASES.conv_relu_cat(), U55)
    assert (len(done.notes), list(patterns.unfused_activations(done.module))) == (1, [])
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot


def test_a_negation_keeps_its_scale_and_no_code_changes(snapshot):
    done = rewritten("negation-scale", FAULTS.joined_negation(), U55)
    (negation,) = graphs.calls(done.module, "neg")
    assert {qdq.encoding(x).scale for x in negation.users} == {qdq.encoding(graphs.source(negation)).scale}
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert not rewritten("negation-scale", model(lambda x: -x), U55).notes
    assert done.golden == snapshot


def test_whole_bounds_become_floats(snapshot):
    done = rewritten("clamp-bounds", model(lambda x: x.clamp(0, 2)), M55)
    assert repr(graphs.calls(done.module, "clamp")[0].args[1:]) == "(0.0, 2.0)"
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert not rewritten("clamp-bounds", model(lambda x: x.clamp(0.5, 2.0)), M55).notes
    assert done.golden == snapshot


def test_only_an_operator_in_float_is_taken_apart(snapshot):
    done = rewritten("portable-form", CASES.quiet_linear(), M55, kept=["linear"])
    assert ("linear" in done.before, "linear" in done.after) == (True, False)
    assert_same_function(done.old_outputs, done.new_outputs)
    assert not rewritten("portable-form", CASES.quiet_linear(), M55).notes
    assert done.golden == snapshot


def test_a_state_is_marked_for_the_emitter(snapshot):
    done = rewritten("initial-state", CASES.running_state(), M55, earlier=["state-read"])
    assert sum(bool(node.meta.get("et_init_buffer")) for node in done.module.graph.nodes) == len(done.notes) == 1
    assert done.golden == snapshot


def test_a_table_holds_what_the_float_operators_gave(snapshot):
    done = rewritten("lookup-table", model(lambda x: (1 - x.sigmoid()) / 2), M55, earlier=["pointwise-range"])
    assert done.after == ["quantized_activation"]
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot


def test_a_row_becomes_a_column(snapshot):
    done = rewritten("row-convolution", CASES.strided_row_conv(), M55)
    (convolution,) = graphs.calls(done.module, "quantized_conv2d_nhwc")
    assert graphs.shape(graphs.source(convolution)) == [1, 64, 1, 8]
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot


def test_a_thin_tensor_is_padded_on_three_axes(snapshot):
    done = rewritten("thin-padding", FAULTS.padded_channels(), M55, earlier=["broadcast-operand"])
    assert [len(graphs.shape(node)) for node in graphs.calls(done.module, "pad")] == [3]
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot


def test_no_partition_ends_on_a_view(snapshot):
    done = rewritten("float-boundary", CASES.roll_output(), "tosa-1.0+int+fp")
    tagged = [node.name for node in graphs.calls(done.module) if node.meta.get("delegation_tag")]
    assert (done.after, bool(done.notes)) == (done.before, True)
    assert any("linear" in name for name in tagged)
    assert not any("view" in name for name in tagged)
    assert done.golden == snapshot


def test_padding_is_folded_up_to_half_a_window(snapshot):
    def padded(amounts):
        return rewritten("fold-padding", model(lambda conv, x: conv(F.pad(x, amounts)), nn.Conv2d(4, 4, 3)), U55)

    folded, left = padded((0, 1, 1, 0)), padded((0, 2, 0, 0))
    assert [list(graphs.calls(x.module, "CONV2D")[0].args[4]) for x in (folded, left)] == [[1, 0, 0, 1], [0, 0, 0, 0]]
    assert (folded.declined, left.declined) == ([], ["the NPU pads by at most half a window"])
    assert folded.golden == snapshot


@pytest.mark.parametrize(("name", "tables"), [("uneven_layer_norm", 3), ("uneven_division", 5), ("even_layer_norm", 1)])
def test_a_steep_table_is_split(name, tables):
    done = rewritten("steep-table", getattr(zoo("miscompiled"), name)(), U85, scheme="a16w8")
    assert sum(map(done.after.count, ("rsqrt", "pow", "reciprocal"))) == tables
    assert_same_function(done.old_outputs, done.new_outputs, min_db=55)


@pytest.mark.parametrize("target", [M55, U55])
def test_state_becomes_codes_and_no_result_changes(target, snapshot):
    done = rewritten("integer-state", zoo("stateful").window(), target, earlier=["state-read"])
    assert {graphs.value(kept.reads[0]).dtype for kept in state.buffers(done.module).values()} == {torch.int8}
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot


def test_state_that_stays_in_float_is_left_so():
    done = rewritten("integer-state", CASES.running_state(), M55, earlier=["state-read"], kept=["add", "tanh", "copy"])
    assert (done.notes, done.declined) == ([], ["it is neither written nor read with one encoding"])


def test_no_buffer_is_written_straight_from_another(snapshot):
    done = rewritten("state-copy", zoo("stateful").delay_line(), M55, earlier=["state-read", "integer-state"])
    assert [value.op for kept in state.buffers(done.module).values() for value in kept.values] == ["call_function"] * 2
    assert len(done.notes) == 1
    assert_same_function(done.old_outputs, done.new_outputs, min_db=200)
    assert done.golden == snapshot


def test_a_choice_beside_a_table_stays_an_integer(snapshot):
    assert rewritten("selected-table", FAULTS.selected_tanh(), "ethos-u85-256").golden == snapshot
