"""`verify.port` passes a healthy board, and names what is wrong with any other."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import serial

import qpipe
from qpipe.report.views import terminal
from tests.standalone.support import needs_qemu, standalone
from tests.support import finding, fired, rerun, status
from tests.test_methods import method
from tests.test_streaming import TIED, noise
from tests.validation.boards import INSTRUCTIONS_PER_TICK, at, cut_at, for_qemu, for_the_host, plugged

CNN = {"target": standalone(clock="25MHz"), "quantizer": {"io": "int8"}}
PATIENT, IMPATIENT = 60, 3
"""A busy machine must not fail a healthy board, and a test of silence should not wait long."""


@pytest.fixture
def ask(build):
    def ask(command, *model, keys=CNN, timeout=PATIENT, **cable):
        with plugged(command, **cable) as port:
            return build(*model, verify={"port": port, "timeout": timeout}, **keys)

    return ask


@pytest.fixture
def copy(build):
    """A passing build's folder, to plant faults in."""
    return Path(shutil.copytree(build(outputs=["validation"], **CNN).folder, "copy"))


def problem(report):
    assert (report.passed, fired(report)) == (False, {"board-mismatch"})
    return finding(report, "board-mismatch").message


def edit(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text(), count=1)
    assert count
    file.write_text(text)


def plant_a_wrong_weight(folder):
    edit(folder / "model_weights.c", r"(= \{\n\s+)(-?(?:0x)?[0-9a-f]+)", r"\1(\2 ^ 1)")


@needs_qemu
@pytest.mark.slow
def test_from_the_first_run_to_a_board_that_passes_and_then_fails(build, ask, cli):
    first = build(verify={"port": str(Path("no-board").absolute())}, **CNN)
    assert "No such file" in problem(first)
    firmware = for_qemu(first.folder)

    report = ask(firmware)
    assert (report.findings, status(report, "board-mismatch"), rerun(report)) == ([], "passed", ["verify"])
    metrics = report.metrics
    assert metrics["board_cycles"] * INSTRUCTIONS_PER_TICK == pytest.approx(metrics["instructions"], rel=0.15)
    assert metrics["board_latency_ms"] == pytest.approx(metrics["board_cycles"] / 25e3)
    assert f"{metrics['board_cycles']:,} cycles, or" in (summary := terminal.summary(report).plain)
    assert "measured by SysTick" in summary
    assert "asked every time" in cli("plan", "model.yaml").out

    good = {file: file.read_bytes() for file in Path(report.folder).rglob("*.[ch]")}
    assert "went silent for 3 s" in problem(ask(firmware, to_board=cut_at(700), timeout=IMPATIENT))
    assert "runs another build" in problem(ask(firmware, keys=CNN | {"target": standalone(optimise="flash")}))
    plant_a_wrong_weight(copy := shutil.copytree(Path(report.folder), Path("copy")))
    assert re.match("the self-test fails .* model_weights is not what was built", problem(ask(for_qemu(copy))))
    assert {file: file.read_bytes() for file in good} == good


@needs_qemu
@pytest.mark.slow
def test_separate_weights_are_checked_where_they_were_flashed(build, ask):
    keys = CNN | {"firmware": {"weights": "separate"}}
    folder = Path(build(outputs=["validation"], **keys).folder)
    loader = "-device", "loader,file=flashed.bin,addr=0x21000000,force-raw=on"
    firmware = [*for_qemu(folder, "-DQPIPE_WEIGHTS_ADDRESS=0x21000000"), *loader]
    Path("flashed.bin").write_bytes(weights := (folder / "model_weights.bin").read_bytes())
    assert status(ask(firmware, keys=keys), "board-mismatch") == "passed"
    Path("flashed.bin").write_bytes(weights[:99] + bytes([weights[99] ^ 1]) + weights[100:])
    assert problem(ask(firmware, keys=keys)).startswith("init fails")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cable", "message"),
    [
        ({"to_board": at(600, lambda _: b"")}, "lost or changed on the way to"),
        ({"to_board": at(600, lambda x: bytes([x ^ 4]))}, "lost or changed on the way to"),
        ({"from_board": at(200, lambda _: b"")}, "lost or changed on the way from"),
        ({"from_board": at(200, lambda x: bytes([x]) + b"log\n")}, "lost or changed on the way from"),
        ({"to_board": lambda n, x: bytes([x] * (n % 11 != 3)), "timeout": IMPATIENT}, "lost or changed between"),
        ({"from_board": at(200, lambda x: bytes([x]), then=cut_at(0)), "timeout": IMPATIENT}, "broke off its answer"),
        ({"from_board": at(200, lambda _: b"?", then=lambda *_: b"?" * 99), "timeout": IMPATIENT}, "broke off"),
        ({"from_board": cut_at(0), "timeout": 1}, "does not answer within 1 s"),
        ({"unplug_at": 600}, "was disconnected"),
    ],
)
def test_a_faulty_cable(ask, copy, cable, message):
    assert message in problem(ask(for_the_host(copy), **cable))


@pytest.mark.slow
def test_a_board_that_starts_late_prints_a_banner_and_has_no_counter(ask, copy):
    banner = at(0, lambda x: b"Booting\xdb\r\n\xc0" + bytes([x]))
    report = ask(for_the_host(copy), to_board=lambda n, x: bytes([x] * (n > 15)), from_board=banner)
    assert (report.findings, "board_cycles" in report.metrics) == ([], False)
    assert "no cycles were measured" in terminal.summary(report).plain


@pytest.mark.slow
def test_ports_that_have_no_validation_firmware(build, ask):
    assert "no answer of the validation firmware at 115200 baud" in problem(ask(["cat"], timeout=IMPATIENT))
    babble = "import os, time\nwhile True: os.write(1, b'\\xc0abc' * 8); time.sleep(0.2)"
    assert "no answer of the validation" in problem(ask([sys.executable, "-c", babble], timeout=IMPATIENT))
    (file := Path("notes.txt").absolute()).write_text("mine")
    assert "not a serial port" in problem(build(verify={"port": str(file)}, **CNN))
    assert file.read_text() == "mine"
    with plugged(["cat"]) as port, serial.Serial(port, exclusive=True):
        assert "another program is using it" in problem(build(verify={"port": port}, **CNN))


@pytest.mark.slow
def test_one_wrong_bit_that_the_self_test_does_not_see(ask, copy):
    edit(
        copy / "model_api.c", r"return (run_calls\(.*\));", r"\1; *(int8_t*)(uintptr_t)model_output_0() ^= 1; return 0;"
    )
    assert "1 of 8 values differ from the host's, by up to 1 steps" in problem(ask(for_the_host(copy)))


@pytest.mark.slow
def test_validation_files_of_another_build(ask, copy):
    edit(copy / "validation" / "qpipe_validation.c", r"  put_word\(MODEL_OUTPUT_0_BYTES\);", "")
    assert "the validation files of another build" in problem(ask(for_the_host(copy)))


@pytest.mark.slow
def test_floats_may_differ_by_rounding_only(build, ask):
    keys = {"target": standalone(), "quantizer": "none"}
    for factor, checks in (("1.00001f", set()), ("1.1f", {"lowering-mismatch"})):
        copy = Path(shutil.copytree(build(outputs=["validation"], **keys).folder, factor))
        scaled = rf"\1; *(float*)(uintptr_t)model_output_0() *= {factor}; return 0;"
        edit(copy / "model_api.c", r"return (run_calls\(.*\));", scaled)
        assert fired(ask(for_the_host(copy), keys=keys)) == checks


@pytest.mark.slow
def test_methods_share_state_on_the_board(build, ask):
    keys = {"target": standalone(), "methods": {"prime": method(1, 16), "peek": {}, "fade": None}}
    copy = Path(shutil.copytree(build("stateful:primed", outputs=["validation"], **keys).folder, "copy"))
    report = ask(for_the_host(copy), "stateful:primed", keys=keys)
    assert (report.findings, "board_sqnr_db" in report.methods["peek"].metrics) == ([], True)
    edit(copy / "validation" / "qpipe_validation.c", r"put_timed\(model_fade_run\)", "put_timed(model_reset)")
    assert not ask(for_the_host(copy), "stateful:primed", keys=keys).passed


@pytest.mark.slow
def test_the_board_feeds_its_own_outputs_back(build, ask):
    noise("steps.npy", 4, 5, 1, 8)
    keys = CNN | {"data": {"calibration": "steps.npy"}, "interface": TIED, "checks": {"state": "off"}}
    copy = Path(shutil.copytree(build("stateful:passed_state", outputs=["validation"], **keys).folder, "copy"))
    assert status(ask(for_the_host(copy), "stateful:passed_state", keys=keys), "board-mismatch") == "passed"
    edit(copy / "model_api.c", r"  if \(!status\) memcpy.*", "")
    assert "wrong in sample 1" in problem(ask(for_the_host(copy), "stateful:passed_state", keys=keys))


@pytest.mark.slow
def test_a_build_that_fails_on_the_host_asks_no_board_and_has_no_firmware(build):
    report = build(verify={"port": str(Path("no-board").absolute())}, checks={"budget": {"flash": 1}}, **CNN)
    assert (fired(report), status(report, "board-mismatch")) == ({"budget"}, "skipped")
    assert not Path(report.folder, "validation").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outputs": ["c-api", "validation"]}, "validation is for a standalone program"),
        ({"verify": {"port": "/no/board"}}, "only a standalone program has validation firmware"),
        ({"target": standalone(), "verify": {"port": "ttyACM0"}}, "not the path of a serial port"),
        ({"target": standalone(), "verify": {"baud": 0}}, "300"),
    ],
)
def test_a_spec_that_cannot_work(build, keys, message):
    with pytest.raises(qpipe.UsageError, match=message):
        build(**keys)
