"""A program from a quantized file gives the codes that the file's own runtime does."""

from pathlib import Path

import numpy as np
import pytest
from onnxruntime import quantization

import qpipe
from benchmarks.tiny import through_vela
from qpipe.checks.export_mismatch import ExportMismatch
from tests.quantized_files import M55, TARGETS, U55, built, codes_off, random_codes, residual_network
from tests.standalone.support import M4, standalone
from tests.support import applied, finding, fired, slow
from tests.worker.importing import Tflite, load, normal, on_the_runtime, onnx_file


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_tflite_file_is_exact_before_its_softmax(dtype, target):
    report = built(file := residual_network(dtype), target)
    logits, probabilities = codes_off(report, file, random_codes(dtype, 64, 1, 8, 8, 3))
    assert report.passed and not fired(report) and logits == 0 and probabilities <= 2


@pytest.mark.parametrize("target", [slow(U55), slow(standalone(M4))], ids=str)
def test_so_is_one_with_16_bit_activations(target):
    t = Tflite()
    weight = t.tensor((4, 3, 3, 3), data=random_codes("int8", 4, 3, 3, 3), **t.coded([0.0031, 0.002, 0.0047, 0.001]))
    bias = t.tensor([4], data=np.int64(normal(4) * 90_000), **t.coded([3.1e-7, 2e-7, 4.7e-7, 1e-7], 0, "int64"))
    x, window = t.input(1, 6, 6, 3, **t.coded(1e-4, 0, "int16")), {"strideH": 1, "strideW": 1}
    file = t.save(t("CONV_2D", x, weight, bias, results=[t.coded(3.3e-4, 0, "int16")], options="Conv2D", **window))
    report = built(file, target)
    assert report.passed and not fired(report) and codes_off(report, file, random_codes("int16", 8, 1, 6, 6, 3)) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("is_apart", [False, True])
def test_padding_and_a_softmax_cost_what_they_do_under_vela(is_apart):
    t = Tflite()

    def result(*shape):
        return {"shape": shape, **t.coded(0.0313, 3)}

    x = t.input(1, 24, 24, 2, **t.coded(0.0313, 3))
    x = t("PAD", x, [[0, 0], [0, 1], [0, 1], [0, 0]], results=[result(1, 25, 25, 2)]) if is_apart else x
    weight = t.tensor((12, 3, 3, 2), data=random_codes("int8", 12, 3, 3, 2), **t.coded(0.0031))
    bias = t.tensor([12], data=np.int32(normal(12) * 900), **t.coded(0.0313 * 0.0031, 0, "int32"))
    window = {"padding": int(is_apart), "strideH": 2, "strideW": 2}
    x = t("CONV_2D", x, weight, bias, results=[result(1, 12, 12, 12)], options="Conv2D", **window)
    x = t("MEAN", x, [1, 2], results=[result(1, 12)], options="Reducer")
    file = t.save(t("SOFTMAX", x, results=[result(1, 12) | t.coded(1 / 256, -128)], options="Softmax", beta=1))
    assert built(file, U55).metrics["npu_cycles"] <= 1.01 * through_vela(file, U55, "Performance")["cycles"]


@pytest.mark.slow
def test_xnnpack_takes_its_layers_too():
    report = built(file := residual_network(), "xnnpack")
    left = {x.origin.op for x in report.findings if x.check == "cpu-fallback"}
    assert report.passed and left.isdisjoint({"conv2d", "linear", "add"})
    assert codes_off(report, file, random_codes("int8", 16, 1, 8, 8, 3))[0] <= 2


def test_a_float_target_says_what_to_do():
    with pytest.raises(qpipe.UsageError, match="quantized already, and this build is float"):
        built(residual_network(), "portable")


def test_random_samples_say_nothing_of_its_ranges():
    report = built(residual_network(), M55, data={"calibration": "random"}, checks={"saturation": {"max_share": 0}})
    assert report.passed and "saturation" not in fired(report)


def test_samples_may_be_the_files_codes_or_the_real_values():
    file, codes = residual_network(), random_codes("int8", 4, 8, 8, 3)
    labels = [logits.argmax() for logits, _ in on_the_runtime(load(file), *codes[:, None, None])]
    for samples in (codes, (codes.astype(np.float32) - 3) * np.float32(0.02)):
        np.savez("samples.npz", x=samples, label=labels)
        report = built(file, M55, data={"evaluation": {"path": "samples.npz", "labels": "label"}})
        assert report.metrics["top1"] == 1 and "channel-linear" in applied(report)
        assert codes_off(report, file, codes[:, None]) == [0, 0]


@pytest.mark.slow
def test_a_program_that_is_further_from_the_runtime_is_reported():
    report = built(residual_network(), U55, checks={ExportMismatch.name: {"max_codes": -1}})
    assert "from LiteRT" in finding(report, ExportMismatch.name).message


def test_an_output_that_is_a_picture_is_compared_by_its_codes_too():
    imported = load(residual_network(), until=["t3"])
    assert imported.traced.ports.steps == [pytest.approx(0.0313)]


def test_a_file_with_feeds_is_compared_as_firmware_would_call_it():
    t = Tflite()
    x, state = (t.input(1, 4, **t.coded(scale, 3)) for scale in (0.0071, 0.0313))
    file = t.save(t("ADD", x, state, results=[t.coded(0.0313, 3)], options="Add"))
    keys = {"interface": {"outputs": {"t2": {"feeds": "t1"}}}, "checks": {ExportMismatch.name: {"max_codes": -1}}}
    assert "up to 0 codes from LiteRT" in finding(built(file, M55, **keys), ExportMismatch.name).message


def test_a_program_that_was_not_run_was_not_compared():
    (outcome,) = (x for x in built(residual_network(), M55, verify="off").checks if x.name == ExportMismatch.name)
    assert (outcome.status, outcome.reason) == ("skipped", "verification is off")


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter(np.float32(normal(8, 1, 3, 8, 8)))

    def get_next(self):
        return next(({"x": row} for row in self.rows), None)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QInt8"), ("QOperator", "QUInt8")])
def test_what_onnxruntime_quantized_keeps_its_codes(form, activations, target):
    weights = {"first": (4, 3, 3, 3), "bias": (4,), "second": (4, 4, 3, 3), "head": (5, 64), "offset": (5,)}
    source = onnx_file(
        """(float[1, 3, 8, 8] x) => (float[1, 5] y) {
        sums = Conv<pads=[1, 1, 1, 1]>(x, first, bias)
        features = Relu(sums)
        branch = Conv<pads=[1, 1, 1, 1]>(features, second)
        both = Add(features, branch)
        means = GlobalAveragePool(both)
        gates = Sigmoid(means)
        gated = Mul(both, gates)
        pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(gated)
        flat = Flatten(pooled)
        y = Gemm<transB=1>(flat, head, offset) }""",
        **{name: normal(*shape) / 4 for name, shape in weights.items()},
    )
    types = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(source, file := Path("int8.onnx").absolute(), Samples(), per_channel=True, **types)
    report = built(file, target)
    assert report.passed and not fired(report) and codes_off(report, file, np.float32(normal(16, 1, 3, 8, 8)))[0] <= 1


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_so_does_attention_though_its_norm_stays_in_float(target):
    source = onnx_file(
        """(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) {
        keys = Transpose<perm=[0, 1, 3, 2]>(x)
        scores = MatMul(x, keys)
        shares = Softmax(scores)
        mixed = MatMul(shares, x)
        leaky = LeakyRelu<alpha=0.3>(mixed)
        y = LayerNormalization(leaky, gain, bias) }""",
        gain=normal(8),
        bias=normal(8) / 4,
    )
    quantization.quantize_static(source, file := Path("int8.onnx").absolute(), Samples())
    report = built(file, target)
    assert report.passed and {x.origin.op for x in report.findings if x.check == "cpu-fallback"} == {"layer_norm"}
    assert report.metrics["sqnr_db"] > 30
