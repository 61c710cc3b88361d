"""The hook for real hardware, with real child processes."""

import sys
from pathlib import Path

import psutil
import pytest

import qpipe
from qpipe.worker.steps.runner import expand
from tests.support import finding, wait_for

ARGUMENTS = ["-m", "{pte}", "-i", "{input}", "-o", "{output}"]
EXECUTES = """
import pathlib, sys, torch
from executorch.runtime import Runtime
pte, source, prefix = sys.argv[2::2]
method = Runtime.get().load_program(pte).load_method("forward")
sample = torch.frombuffer(bytearray(pathlib.Path(source).read_bytes()), dtype=torch.float32).view(1, 3, 8, 8)
pathlib.Path(f"{prefix}-0.bin").write_bytes(method.execute([sample])[0].numpy().tobytes())
"""


@pytest.fixture
def with_runner(build):
    def run(code, **keys):
        Path("runner.py").write_text(code)
        return build(
            target="portable", verify={"command": [sys.executable, "runner.py", *ARGUMENTS], "samples": 2, **keys}
        )

    return run


@pytest.mark.slow
def test_a_runner_that_executes_the_program(with_runner):
    report = with_runner(EXECUTES)
    assert report.passed
    assert report.metrics["runner_sqnr_db"] > 100


def test_a_runner_that_gives_other_outputs(with_runner):
    report = with_runner("import sys; open(sys.argv[-1] + '-0.bin', 'wb').write(bytes(32))")
    assert "under python" in finding(report, "lowering-mismatch").message


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; open(sys.argv[-1] + '-0.bin', 'wb').write(bytes(7))", r"wrote 7 bytes .* has 32 bytes"),
        ("pass", "wrote no output-0.bin"),
        ("import sys; sys.exit('no board')", "ended with status 1"),
    ],
)
def test_a_runner_that_fails(with_runner, code, message):
    with pytest.raises(qpipe.StageError, match=message):
        with_runner(code)


@pytest.mark.slow
def test_a_runner_that_hangs_is_stopped_with_its_children(with_runner):
    code = "import subprocess; subprocess.run('echo $$ > pid; exec sleep 600', shell=True)"
    with pytest.raises(qpipe.StageError, match="time limit of 3 s"):
        with_runner(code, timeout=3)
    pid = int(Path("pid").read_text())

    def has_ended():  # a signal takes a moment to arrive
        return all(x.info["status"] == psutil.STATUS_ZOMBIE for x in psutil.process_iter(["status"]) if x.pid == pid)

    wait_for(has_ended, 30)


def test_a_missing_runner(build):
    with pytest.raises(qpipe.ToolError, match="cannot start"):
        build(target="portable", verify={"command": ["no-such-runner; touch made", *ARGUMENTS]})
    assert not Path("made").exists()


def test_several_inputs_repeat_their_flag():
    words = expand(["run", *ARGUMENTS, "{inputs}", "--second={input1}"], Path("p"), [Path("a"), Path("b")], Path("o"))
    assert " ".join(words) == "run -m p -i a -i b -o o a b --second=b"
