"""Each of TFLite's integer operators keeps its codes on each kind of target."""

import numpy as np
import pytest

from tests.quantized_files import M55, TARGETS, built, codes_off, random_codes
from tests.standalone.support import M4, standalone
from tests.support import fired
from tests.worker.importing import Tflite, load, normal, on_the_runtime, results


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_an_activation_gives_literts_code_for_every_code(target):
    t = Tflite()
    x, results = t.input(1, 4, 8, 8, **t.coded(0.0473, 7)), []
    for kind, encoding, options in [
        *((kind, (0.0237, -112), {}) for kind in ("HARD_SWISH", "QUANTIZE", "RELU", "RELU6", "ABS")),
        *((kind, (0.1791, -3), {}) for kind in ("HARD_SWISH", "QUANTIZE", "RELU", "EXP")),
        ("LEAKY_RELU", (0.0291, -70), {"options": "LeakyRelu", "alpha": 0.2}),
        ("LOGISTIC", (1 / 256, -128), {}),
        ("TANH", (1 / 128, 0), {}),
    ]:
        results.append(t(kind, x, results=[t.coded(*encoding)], **options))
    report = built(file := t.save(results), target)
    assert report.passed and not any(codes_off(report, file, np.int8(range(-128, 128)).reshape(1, 1, 4, 8, 8)))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_so_does_arithmetic_for_every_pair(target):
    t, step = Tflite(), np.float32(0.0473)

    def binary(kind, first, second, scale):
        return t(kind.upper(), first, second, results=[t.coded(scale, 3)], options=kind)

    pairs = t.input(2, 256, 16, 16, **t.coded(step, 7))
    a, b = (t("SLICE", pairs, [at, 0, 0, 0], [1, 256, 16, 16], results=[t.coded(step, 7)]) for at in range(2))
    finer = t("QUANTIZE", b, results=[t.coded(0.0189, -9)])
    tied, chained = binary("Add", a, b, 2 * step), binary("Add", binary("Add", a, finer, 0.0311), a, 0.0911)
    file = t.save([tied, chained, binary("Sub", a, finer, 0.0613), binary("Mul", a, finer, 0.0713)])
    x = np.stack(np.meshgrid(*[np.int8(range(-128, 128))] * 2)).reshape(1, 2, 256, 16, 16)
    assert (report := built(file, target)).passed and not any(codes_off(report, file, x))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_other_operators_are_exact_or_a_code_off(target):
    t, same = Tflite(), (0.0473, 7)
    x, pool = t.input(1, 8, 8, 8, **t.coded(*same)), {"options": "Pool2D", "filterHeight": 3, "filterWidth": 3}

    def call(kind, encoding, *others, **options):
        return t(kind, x, *others, results=[t.coded(*encoding)], **options)

    def constant(*shape):
        return t.tensor(shape, data=random_codes("int8", *shape), **t.coded(0.003, -9))

    exact = [
        call("PRELU", (0.031, -50), constant(1, 1, 8)),
        *(call("MEAN", (0.02, 1), axes, options="Reducer") for axes in ([1], [3])),
        *(call("AVERAGE_POOL_2D", same, strideH=stride, strideW=stride, **pool) for stride in (1, 2)),
        call("PAD", same, [[0, 0], [1, 1], [0, 2], [0, 3]]),
    ]
    near = [
        call("BATCH_MATMUL", (0.5, 1), call("QUANTIZE", (0.0711, -9)), options="BatchMatMul"),
        call("SQUARED_DIFFERENCE", (0.3, -128), constant(8)),
        call("SOFTMAX", (1 / 256, -128), options="Softmax", beta=0.5),
        call("LOG_SOFTMAX", (1 / 16, 127)),
    ]
    report = built(file := t.save(exact + near), target)
    distances = codes_off(report, file, random_codes("int8", 8, 1, 8, 8, 8))
    assert report.passed and not any(distances[: len(exact)]) and max(distances) <= 1
    in_float = {x.origin.op for x in report.findings if x.check == "cpu-fallback"}
    assert in_float == {"log_softmax", *(("sub", "mul") if target == M55 else ())}


@pytest.mark.parametrize("scale", [None, 0.5])
def test_a_bias_has_the_scale_of_its_sums_whatever_the_file_says(scale):
    t = Tflite()
    weight = t.tensor((2, 3), data=random_codes("int8", 2, 3), **t.coded([2**-6, 2**-7]))
    bias = t.tensor([2], data=np.int32([900, -700]), **(t.coded(scale, 7, "int32") if scale else {"dtype": "int32"}))
    x = t.input(1, 3, **t.coded(0.125, 3))
    imported = load(t.save(t("FULLY_CONNECTED", x, weight, bias, results=[t.coded(0.31, 1)], options="FullyConnected")))
    calls = random_codes("int8", 4, 1, 1, 3)
    assert np.array_equal(results(imported, *calls), on_the_runtime(imported, *calls))


def test_a_sum_is_not_held_to_the_reference_kernel_that_ignores_scales():
    t = Tflite()
    file = t.save(t("SUM", t.input(1, 8, 8, **t.coded(0.0473, 7)), [2], results=[t.coded(0.2, 1)], options="Reducer"))
    assert (report := built(file, M55)).passed and not fired(report)


@pytest.mark.slow
def test_16_bit_codes_with_a_zero_point_are_computed_in_float():
    t = Tflite()
    wide = t(
        "SOFTMAX",
        t.input(1, 4, **t.coded(0.0473, 7)),
        results=[t.coded(2**-16, -(2**15), "int16")],
        options="Softmax",
        beta=1,
    )
    report = built(t.save(t("DEQUANTIZE", wide)), standalone(M4))
    assert report.passed and "cpu-fallback" in fired(report)


def integer_lstm():
    t, rng = Tflite(), np.random.default_rng(0)
    weights = [
        t.tensor((3, size), data=rng.integers(-127, 128, (3, size), np.int8), **t.coded(0.004 + gate / 1000))
        for size in (4, 3)
        for gate in range(4)
    ]
    biases = [
        t.tensor([3], data=np.int32(normal(3) * 999), **t.coded(0.02 * (0.004 + x / 1000), 0, "int32"))
        for x in range(4)
    ]
    hidden = t.coded(1 / 128, -4)
    state = [t.tensor((1, 3), isVariable=True, **x) for x in (hidden, t.coded(2**-12, 0, "int16"))]
    inputs = t.input(1, 5, 4, **t.coded(0.02, 3)), *weights, -1, -1, -1, *biases, -1, -1, *state
    y = t(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        *inputs,
        results=[hidden],
        options="UnidirectionalSequenceLSTM",
        fusedActivationFunction=4,
    )
    t.graph.operators[-1].intermediates = [t.tensor(**hidden) for _ in range(5)]
    return t.save(y)


def integer_svdf():
    t = Tflite()
    features = t.tensor((6, 4), data=random_codes("int8", 6, 4), **t.coded(0.004))
    times = t.tensor((6, 3), data=random_codes("int16", 6, 3), **t.coded(2e-5, 0, "int16"))
    bias = t.tensor([3], data=np.int32(normal(3) * 1e8), **t.coded(2e-9, 0, "int32"))
    state = t.tensor((1, 18), isVariable=True, **t.coded(1e-4, 0, "int16"))
    inputs = t.input(1, 4, **t.coded(0.02, 3)), features, times, bias, state
    return t.save(t("SVDF", *inputs, results=[t.coded(0.02, -9)], options="SVDF", rank=2, fusedActivationFunction=1))


@pytest.mark.parametrize(("write", "shape"), [(integer_lstm, (1, 5, 4)), (integer_svdf, (1, 4))])
def test_an_integer_layer_with_state_follows_litert(write, shape):
    imported, calls = load(write()), random_codes("int8", 6, 1, *shape)
    assert np.abs(np.int32(results(imported, *calls)) - on_the_runtime(imported, *calls)).max() <= 1


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("write", [integer_lstm, integer_svdf])
def test_and_so_does_its_program(write, target):
    report = built(write(), target)
    assert report.passed and [x.check for x in report.findings if x.check in fired(report)] == ["cpu-fallback"] * (
        target == M55
    )
