"""Each fix is needed on the pinned release. When one of these fails, upstream may have mended the fault.

What each does to a graph is in tests/passes/__snapshots__. The fixes of TOSA graphs are in tests/npu.
"""

import pytest

from qpipe import StageError, checks
from qpipe.fixes.catalog import catalog
from tests.support import IMPROVEMENTS, applied, fired, slow, sqnr_on_new_inputs

pytestmark = pytest.mark.slow

M55, U55, U85 = "cortex-m55", "ethos-u55-128", "ethos-u85-256"
STANDALONE = {"name": "cortex-m4", "runtime": "standalone"}
WIDE = {"scheme": "a16w8", "observer": "minmax"}
DEMANDING = {"checks": {"quantization-error": {"warning_db": 35}}}
NEEDED_BY = {
    "batch-norm": ("spellings:preactivation", M55, {}),
    "batch-pooling": ("layers:batch_pooling", U55, {}),
    "both-branches": ("counting:branching", STANDALONE, {}),
    "broadcast-operand": ("spellings:squeeze_and_excite", M55, {}),
    "canonical-op": ("cases:narrow_input", U55, {}),
    "choice-on-codes": ("layers:best_two", M55, {}),
    "clamp-bounds": ("faults:whole_bounds", M55, {}),
    "compound-activation": ("layers:glu", M55, {}),
    "compound-operator": ("idioms:blend", M55, {}),
    "computed-weight": ("cases:computed_weight", M55, {}),
    "depthwise-padding": ("kernel_limits:tall_padding", "cortex-m4", {}),
    "dilated-pooling": ("idioms:dilated_pool", U55, {}),
    "dynamic-weight": ("idioms:correlation", U55, {}),
    "embedding-rows": ("layers:embedding", "xnnpack", {"checks": {"cpu-fallback": {"allow": ["mean"]}}}),
    "embedding-table": ("layers:embedding", M55, {}),
    "equalization": ("blocks:uneven_relu", M55, {}),
    "extremum-broadcast": ("kernel_limits:ceiling_by_channel", M55, {}),
    "fixed-scale": ("cases:softmax_cat", M55, {}),
    "float-boundary": ("cases:roll_output", "tosa-1.0+int+fp", {"fixes": {"disable": ["canonical-op"]}}),
    "functionalize": ("cases:slice_assign", M55, {"fixes": {"disable": ["canonical-op"]}}),
    "gated-activation": ("blocks:uneven_hardswish", M55, {}),
    "grid-sample": ("idioms:fixed_warp", U55, {}),
    "idle-partition": ("idioms:only_reshaped", U55, {}),
    "indexed-write": ("idioms:accumulated_rows", M55, {}),
    "initial-state": ("cases:running_state", M55, {}),
    "integer-clamp": ("cases:relu_after_view", M55, {}),
    "integer-mask": ("idioms:valid_steps", U55, {"fixes": {"disable": ["integer-operand"]}}),
    "integer-operand": ("counting:sine_of_a_class", STANDALONE, {"quantizer": "none"}),
    "large-mask": ("cases:masked_softmax", M55, {}),
    "long-axis": ("kernel_limits:long_depthwise", M55, {}),
    "long-softmax": ("kernel_limits:long_softmax", M55, {}),
    "lookup-table": ("cases:scalar_gate", M55, {}),
    "masked-extreme": ("idioms:masked_maximum", M55, {}),
    "matrix-product": ("layers:einsum_graph", M55, {}),
    "matrix-transpose": ("kernel_limits:wide_matrix", M55, {}),
    "negation-scale": ("faults:joined_negation", U55, {}),
    "negative-index": ("counting:ring_buffer", STANDALONE, {}),
    "new-tensor": ("blocks:window_mask", U85, {}),
    "normalization": ("layers:layer_norm", M55, {}),
    "order-statistic": ("idioms:median_filter", M55, {}),
    "output-scales": ("uneven:pressure_forecast", U55, {}),
    "pointwise-range": ("cases:scalar_gate", M55, {}),
    "pool-indices": ("idioms:pool_with_indices", M55, {}),
    "pool-padding": ("layers:avgpool1d_padded", "cortex-m4", {}),
    "pool-values": ("idioms:pool_with_indices", U55, {"checks": {"cpu-fallback": {"allow": ["add"]}}}),
    "pooling": ("faults:other_axes", M55, {}),
    "portable-form": ("cases:plain_cnn", M55, {"quantizer": "none"}),
    "quantized-pad": ("faults:padded_product", "xnnpack", {}),
    "range-margin": ("layers:stock_transformer", M55, {"checks": {"quantization-error": {"warning_db": 24}}}),
    "recurrent-layer": ("layers:gru_cell", M55, {}),
    "reduction": ("layers:l2_normalize", M55, {}),
    "requantize-activation": ("cases:conv_relu_cat", U55, {}),
    "resize": ("layers:nearest_x3", U55, {}),
    "row-convolution": ("cases:strided_row_conv", M55, {}),
    "same-padding": ("cases:same_padding", M55, {}),
    "scalar-select": ("cases:masked_softmax", M55, {}),
    "selected-table": ("faults:selected_tanh", U85, {}),
    "shared-weight": ("miscompiled:tower_with_two_norms", U55, {}),
    "sliding-window": ("idioms:windows", M55, {}),
    "small-values": ("cases:quiet_mlp", U85, {"quantizer": "a16w8"}),
    "softmax-axis": ("faults:other_axes", M55, {}),
    "state-copy": ("stateful:delay_line", M55, {}),
    "state-read": ("cases:running_state", M55, {}),
    "steady-statistics": ("blocks:norm_after_norm", U85, {}),
    "steep-table": ("miscompiled:uneven_layer_norm", U85, {"quantizer": WIDE, "fixes": {"disable": ["token-scales"]}}),
    "tensor-select": ("layers:greater_of_two", U55, {}),
    "thin-padding": ("faults:padded_channels", M55, {}),
    "token-scales": ("delicate:loud_token", U55, {"quantizer": WIDE, **DEMANDING}),
    "tosa-table": ("layers:mish", U55, {}),
    "transposed-convolution": ("layers:deconv1d", M55, {}),
    "transposed-padding": ("kernel_limits:cropping_deconvolution", M55, {}),
    "uneven-pooling": ("layers:adaptive_avg_uneven", M55, {}),
    "volume-layer": ("layers:conv3d", M55, {}),
    "wide-stride": ("cases:wide_stride_depthwise", U55, {}),
}
UNSIGNED = {"interface": {"inputs": {"image": {"dtype": "uint8"}}}}
SAVED_BY = {
    "arena-packing": ("optimizable:uneven_sizes", M55, {}, "ram_bytes"),
    "cancelled-transposes": ("optimizable:causal", M55, {}, "copied_bytes"),
    "dead-channels": ("optimizable:pruned", U55, {}, "pte_bytes"),
    "flatten-order": ("optimizable:flattened_picture", M55, {}, "copied_bytes"),
    "fold-padding": ("faults:uneven_padding", U55, {}, "npu_cycles"),
    "integer-state": ("stateful:window", M55, {}, "ram_bytes"),
    "kernel-padding": ("optimizable:padded_picture", M55, {}, "copied_bytes"),
    "unsigned-codes": ("cameras:stem", M55, UNSIGNED | {"quantizer": {"io": "int8"}}, "ram_bytes"),
}
ELSEWHERE = {"input-normalization": "tests/test_interface.py", "row-tiling": "tests/test_goals.py"}
ELSEWHERE |= {"input-offset": "tests/test_output_error.py"}
ELSEWHERE |= dict.fromkeys(("few-pixels", "single-channel"), "tests/passes/test_kernel_limits.py")
ELSEWHERE |= dict.fromkeys(("older-kernels", "older-signatures"), "tests/firmware/test_older_runtimes.py")
ELSEWHERE |= dict.fromkeys(
    ("attention", "folded-gain", "fused-conversion", "split-projection", "wide-mean"), "tests/test_widths.py"
)
ELSEWHERE |= dict.fromkeys(
    ("dft-layer", "dynamic-range", "fourier-transform", "logarithm-range", "spectrogram", "spectrogram-of-codes"),
    "tests/test_sound.py",
)
ELSEWHERE |= {"counter-range": "tests/test_streaming.py", "detection-tail": "tests/test_detectors.py"}
ELSEWHERE |= dict.fromkeys(("channel-linear", "coded-softmax", "weight-zero-point"), "tests/test_quantized_files.py")
ELSEWHERE |= dict.fromkeys(("tflite-table", "wide-recurrence"), "tests/test_quantized_operators.py")
REFINING = {"channel-scales", "clamped-range", "input-grid", "pool-range", "small-factors", "state-range"}
"""tests/passes/test_refinements.py measures what these gain."""
CRASH_WITHOUT = {
    "both-branches": "a branch or a loop",
    "dynamic-weight": "unsupported param type",
    "integer-operand": "Unsupported dtype",
    "selected-table": "matching dtypes",
    "pool-padding": "is invalid for input",
    "computed-weight": "symmetric weight",
    "wide-stride": "could not run on NPU",
}


def test_every_fix_has_a_build_that_needs_it():
    of_graphs = {name for name, fix in catalog().items() if fix.point not in ("compiled", "vela")}
    assert of_graphs == {*NEEDED_BY, *SAVED_BY, *ELSEWHERE, *REFINING}


@pytest.mark.parametrize("name", SAVED_BY)
def test_an_optimization_saves_and_changes_no_output(build, name):
    model, target, keys, metric = SAVED_BY[name]
    optimized, plain = (build(model, target, fixes={"disable": off}, **keys) for off in ([], [name]))
    assert (optimized.passed, name in applied(optimized)) == (True, True)
    assert optimized.metrics[metric] < plain.metrics[metric]
    assert optimized.metrics["sqnr_db"] == plain.metrics["sqnr_db"]


@pytest.mark.parametrize("name", NEEDED_BY)
def test_a_fix_is_needed(build, name):
    model, target, keys = NEEDED_BY[name]
    keys, check = {"quantizer": "a8w8"} | keys, catalog()[name].satisfies  # or 16 bits might stand in for the fix
    assert check in checks.registry()
    fixed = build(model, target, **keys)
    assert fixed.passed
    assert name in applied(fixed)
    assert check not in fired(fixed)

    without = keys | {"fixes": {"disable": [name, *keys.get("fixes", {}).get("disable", [])]}}
    if name in CRASH_WITHOUT:
        with pytest.raises(StageError, match=CRASH_WITHOUT[name]):
            build(model, target, **without)
    else:
        unrun = {"verify": "off"} if check in ("cpu-fallback", "isa-contract", "float-island") else {}
        assert check in fired(build(model, target, **without, **unrun))


SPELLINGS = (
    *("moves", "activations", "streaming_state", "probabilities_last", "computed_weights", "row_convolutions"),
    *("scalars", "unfused", "writes_through_views", "named_padding", "wide_strides"),
)


@pytest.mark.parametrize("target", [M55, U55])
@pytest.mark.parametrize("model", SPELLINGS)
def test_other_spellings_build_right_and_in_integers(build, model, target):
    report = build(f"spellings:{model}", target)
    assert not report.findings
    assert sqnr_on_new_inputs(report, f"spellings:{model}") >= 24


@pytest.mark.parametrize(
    ("model", "target"), [("shifted_into_zeros", M55), ("shuffle_unit", "xnnpack"), ("long_medians", STANDALONE)]
)
def test_an_idiom_builds_right_and_in_integers(build, model, target):
    report = build(f"idioms:{model}", target)
    assert not report.findings
    assert sqnr_on_new_inputs(report, f"idioms:{model}") >= 24


@pytest.mark.parametrize("target", [M55, slow(U55), slow(STANDALONE), slow("xnnpack")])
def test_weights_that_depend_on_the_input(build, target):
    report = build("idioms:modulated", target)
    assert not report.findings
    assert sqnr_on_new_inputs(report, "idioms:modulated") >= 24


def test_thin_tensors_of_any_kind_are_padded_rightly(build):
    report = build("faults:padded_thin_tensors", M55)
    assert not report.findings
    assert sqnr_on_new_inputs(report, "faults:padded_thin_tensors") >= 24


@pytest.mark.parametrize("target", [M55, U85])
def test_masks_of_every_kind_are_softened_and_say_by_how_much(build, target):
    report = build("spellings:masks", target)
    assert sqnr_on_new_inputs(report, "spellings:masks") >= 24
    assert "probabilities change by up to" in next(fix for fix in report.fixes if fix.name == "large-mask").notes[0]


@pytest.mark.parametrize("target", [M55, U55, "xnnpack"])
def test_a_healthy_model_keeps_its_bytes_but_for_improvements(build, target):
    repaired = build(target=target, fixes={"disable": sorted(IMPROVEMENTS)}, quantizer={"recover": "off"})
    assert repaired.pte.sha256 == build(target=target, fixes="none").pte.sha256


@pytest.mark.parametrize("model", ["convolution_twice", "row_convolution_twice", "linear_twice", "norm_beside_a_skip"])
def test_a_layer_with_several_uses_builds_right_for_xnnpack(build, model):
    report = build(f"miscompiled:{model}", "xnnpack")
    assert not report.findings
    assert sqnr_on_new_inputs(report, f"miscompiled:{model}") >= 24


@pytest.mark.parametrize(
    ("model", "target"), [("tower_with_two_norms", "tosa-1.0+fp"), ("norm_after_a_computed_weight", U55)]
)
def test_a_norm_is_folded_rightly_in_float_and_into_a_computed_weight(build, model, target):
    report = build(f"miscompiled:{model}", target)
    assert (report.findings, applied(report)) == ([], {"shared-weight"})


def test_a_misfolded_norm_is_not_blamed_on_quantization(build):
    assert fired(build("miscompiled:norm_beside_a_skip", "xnnpack", fixes="none")) == {"export-mismatch"}


@pytest.mark.parametrize(("model", "target"), [("layer_norm", U55), ("rms_norm", U85), ("division", "tosa-1.0+int")])
def test_a_16_bit_norm_of_uneven_tokens_keeps_its_precision(build, model, target):
    report = build(f"miscompiled:uneven_{model}", target, quantizer=WIDE)
    assert not report.findings
    assert report.metrics["lowering_sqnr_db"] > 55


def test_an_essential_pass_runs_and_is_reported_without_fixes(build):
    assert applied(build("faults:whole_bounds", M55, fixes="none")) == {"clamp-bounds"}
