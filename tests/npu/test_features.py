"""The interpreter equals the TOSA reference model on each thing that an NPU can do."""

import re
import subprocess
import sys

import numpy as np
import pytest

from qpipe.targets import targets
from qpipe.worker.backends.ethos_u.interpreter.operations.scales import Rounding, shift_right
from tests.npu.support import U55, U65, U85, compiled, graph_of


def block(f):
    x = f.relu(f.conv(f.input(1, 12, 12, 5), 40, (3, 3), (2, 2), (1, 1)))
    y = f.conv(f.table(f.depthwise(x, 1, (3, 3), padding=(1, 1))), 40)
    return f.reduce("SUM", f.pool(f.binary("ADD", x, y), "AVG", (3, 3), padding=(1, 1)), 3)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("target", [name for name in targets() if name.startswith("ethos")])
def test_every_npu(target, dtype):
    stream, fault = compiled(graph_of(block, dtype=dtype), target)
    assert fault(stream) is None


def tall(f):
    x = f.input(1, 64, 32, 3)
    for channels in (32, 32, 3):
        x = f.conv(x, channels, (3, 3), padding=(1, 1))
    return x


def linear(f):
    return f.conv(f.input(1, 1, 1, 256), 256)


def deep(f):
    return f.conv(f.input(1, 8, 8, 64), 96, (3, 3), padding=(1, 1))


def chain(f):
    return f.binary("MUL", f.binary("ADD", f.input(1, 4, 4, 16), f.input(1, 4, 4, 16)), f.input(1, 4, 4, 16))


def product(f):
    return f.matmul(f.input(2, 5, 7), f.input(2, 7, 3))


def lookup(f):
    return f.gather(f.input(1, 6, 8), f.indices([[4, 0, 4]]))


def larger(f):
    x, y = f.input(1, 4, 6), f.input(1, 4, 6)
    return f.select(f.binary("GREATER", x, y), x, y)


def feature(name, listed, write, target, *settings, **options):
    return pytest.param(listed, write, target, settings, options, id=f"{name}-{target}")


FEATURES = [
    *(feature("cascade", r"IFM_BASE2 .*0x[1-9a-f]", tall, x, "Shared_Sram", "--optimise=Size") for x in (U55, U85)),
    *(feature("weight-dma", r"WEIGHT_REGION +1", tall, x, "Shared_Sram") for x in (U55, U85)),
    *(feature("fast-scratch", r"FM_REGION +2", tall, x, "Dedicated_Sram_384KB") for x in (U65, U85)),
    *(feature("4-bit", "OP_CONV", deep, x, weights="4-bit") for x in (U55, U85)),
    *(
        feature("dilation", "DILATION_X2", lambda f: f.conv(f.input(1, 9, 9, 8), 8, (3, 3), dilation=(2, 2)), x)
        for x in (U55, U85)
    ),
    *(
        feature("subkernels", r"KERNEL_WIDTH_M1 +10", lambda f: f.conv(f.input(1, 12, 12, 3), 8, (11, 11)), x)
        for x in (U55, U85)
    ),
    *(
        feature("padded-max", "MODE_MAX", lambda f: f.pool(f.input(1, 7, 7, 3), "MAX", (3, 3), (2, 2), (1, 1)), x)
        for x in (U55, U85)
    ),
    *(feature("product", "OP_(CONV|ELEMENTWISE)", product, x) for x in (U55, U85)),
    feature("two-cores", r"WEIGHT1_LENGTH .*length = [1-9]", deep, U65),
    feature("zero-insertion", "UPSCALE_MODE_ZEROS", lambda f: f.transposed_conv(f.input(1, 4, 4, 8), 8), U55),
    feature("nearest", "UPSCALE_MODE_NEAREST", lambda f: f.resize(f.input(1, 4, 4, 8), (8, 8)), U55),
    feature("wide-accumulators", "ACC_FORMAT_I40", deep, U55, dtype="int16"),
    feature("wide-accumulators", "ACC_FORMAT_I48", deep, U85, dtype="int16"),
    feature("fast-weights", "WEIGHT_FORMAT_FWD", linear, U85),
    feature("fast-palette", "WEIGHT_FORMAT_FWD", linear, U85, weights="4-bit"),
    feature("fast-small-palette", "WEIGHT_FORMAT_FWD", linear, U85, weights="ternary"),
    feature("sparse", "SPARSE_2_4", deep, U85, weights="2:4"),
    feature("chain", "STORAGE_CHAINED", chain, U85),
    feature("kept-sums", "ACC_INPUT_(KEEP|IFM2)", lambda f: f.conv(f.input(1, 3, 4, 4, 8), 8, (2, 1, 1)), U85),
    feature("transposed", "TRANSPOSE_CHW", lambda f: f.transpose(deep(f), 0, 3, 1, 2), U85),
    feature("reversed", "REVERSE_W", lambda f: f.reverse(f.input(1, 4, 6, 8), 2), U85),
    feature("bilinear", "MODE_BILINEAR", lambda f: f.resize(f.input(1, 4, 5, 8), (9, 7), bilinear=True), U85),
    feature("argmax", "MODE_ARGMAX", lambda f: f.argmax(f.input(1, 4, 6, 8), 3), U85),
    feature("gather", "IDX_MODE_ENABLED", lookup, U85),
    feature("select", "MODE_CMP_GT", larger, U85),
    feature("separate-io", r"IFM_REGION +3", deep, U85, None, "--cop-format=COP2", "--separate-io-regions"),
]


@pytest.mark.parametrize(("listed", "write", "target", "settings", "options"), FEATURES)
def test_feature(listed, write, target, settings, options):
    settings = *(settings or [None]), "--verbose-register-command-stream"
    stream, fault = compiled(graph_of(write, **options), target, *settings)
    assert re.search(listed, stream.log), "Vela no longer uses the feature here"
    assert fault(stream) is None


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("batch", [2, 3])
def test_a_table_after_a_batch_of_rows(batch, dtype):
    """Vela 5.1 gets this wrong on the U85 (MLBEDSW-11805), and 5.2 no longer fuses the two."""
    graph = graph_of(lambda f: f.reshape(f.table(f.conv(f.input(batch, 1, 1, 16), 8)), batch, 8), dtype=dtype)
    stream, fault = compiled(graph, U85)
    assert fault(stream) is None


def test_a_batch_gives_what_its_samples_give_alone():
    stream, _ = compiled(graph_of(tall), U55)
    interpreter, samples = stream.interpreter, np.random.default_rng(0).integers(-128, 128, (20, 6144), np.int8)
    alone = [interpreter.run([sample[None]])[0] for sample in samples]
    assert np.array_equal(interpreter.run([samples])[0], np.concatenate(alone))
    assert len({x.tobytes() for x in alone}) == len(samples)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        (Rounding.NATURAL, [-2, -1, -1, 1, 2, 2]),
        (Rounding.SYMMETRIC, [-2, -2, -1, 1, 2, 2]),
        (Rounding.TOWARDS_ZERO, [-1, -1, -1, 1, 1, 1]),
        (Rounding.DOWN, [-2, -2, -2, 1, 1, 1]),
    ],
)
def test_rounding_of_quarters(rounding, expected):
    assert shift_right(np.array([-7, -6, -5, 5, 6, 7]), 2, rounding).tolist() == expected


def test_double_rounding_takes_a_value_just_under_a_half_up():
    under_half = np.array([(1 << 32) - (1 << 30), (1 << 32) - (1 << 30) - 1])
    assert shift_right(under_half, 33, Rounding.DOUBLE).tolist() == [1, 0]
    assert shift_right(under_half, 33, Rounding.NATURAL).tolist() == [0, 0]


def test_the_interpreter_needs_no_torch():
    code = (
        "import sys, qpipe.worker.backends.ethos_u.interpreter; assert not {'torch', 'executorch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
