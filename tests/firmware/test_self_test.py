"""The self-test finds a kernel that is wrong, wherever it is, and is small."""

import re
import zlib
from pathlib import Path

import pytest
import torch

from qpipe.worker.backends.cortex_m.softmax import softmax
from tests.firmware.toolchain import OUT, run_on_the_host
from tests.support import applied, slow

WRONG_OUTPUT = "-6"


def statuses():
    Path("main.c").write_text("int unused;\n")
    healthy, *faulty = map(str.split, run_on_the_host("main.c", driver="planted").splitlines())
    assert healthy == ["healthy", "0"]
    return faulty


def stored():
    table = re.search(r"kCalls\[\] = \{(.*?)\}", (OUT / "model_api.cpp").read_text(), re.DOTALL)[1]
    return bytes(int(x, 16) for x in re.findall(r"0x\w\w", table))


@pytest.mark.parametrize(
    ("model", "target", "least_calls"),
    [
        ("interfaces:confident", "cortex-m4", 6),
        slow("interfaces:confident", "ethos-u55-128", 2),
        slow("interfaces:float_tail", "cortex-m55", 3),
        slow("stateful:window", "cortex-m55", 4),
    ],
)
def test_one_step_in_one_code_of_any_kernel_fails_it(build, model, target, least_calls):
    build(model, target, outputs=["c-api"], checks={"quantization-error": "off"})
    faulty = statuses()
    assert len(faulty) >= least_calls
    assert [name for name, status in faulty if status != WRONG_OUTPUT] == []


@pytest.mark.parametrize("target", ["cortex-m4", slow("ethos-u55-128")])
def test_a_large_input_is_an_excerpt_and_the_softmax_is_not_saturated(build, target):
    build("interfaces:confident", target, outputs=["c-api"], checks={"quantization-error": "off"})
    calls = stored()
    assert len(calls) < 3 * 24 * 24 * 4 / 5
    if target != "cortex-m4":  # there the checksums see the scores themselves
        assert torch.frombuffer(bytearray(calls[-12:]), dtype=torch.float32).max() < 0.9


@pytest.mark.parametrize(
    ("parameters", "length", "width", "crc"),
    [
        ((1649267442, 18, -7936), 7, 128, 0xC87DBBC0),
        ((1374389535, 23, -248), 12, 128, 0x0CDCA9FC),
        ((1374389535, 23, -248), 200, 20, 0xE0AD900D),
        ((1503238554, 26, -31), 2, 6, 0x5AB086B1),
        ((1342177280, 31, 0), 3, 2, 0x2A30C53D),
    ],
)
def test_the_hosts_softmax_has_the_bits_of_cmsis_nn(parameters, length, width, crc):
    """The checksums are those of what arm_softmax_s8 gave."""
    codes = (torch.arange(64 * length) ** 2 * 7919 % (2 * width + 1) % (2 * width) - width).to(torch.int8)
    given = dict(zip(("input_multiplier", "input_shift", "diff_min"), parameters, strict=True))
    assert zlib.crc32(softmax(given | {"input": codes.view(64, length)}).to(torch.int8).numpy().tobytes()) == crc


@pytest.mark.slow
def test_it_stays_exact_where_an_output_gets_its_offset_back_in_float(build):
    report = build("interfaces:pressure", "cortex-m4", outputs=["c-api"])
    assert "output-scales" in applied(report)
    assert float(re.search(r"OUTPUT_0_ELEMENTS, (\S+)f, stored", (OUT / "model_api.cpp").read_text())[1]) < 1e-3
    assert {status for _, status in statuses()} == {WRONG_OUTPUT}
