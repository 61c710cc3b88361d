"""Failures whose cause lies outside the toolchain, and which have to name it."""

import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import QPIPE

LINEAR = """qpipe: 1
model: {source: "torch.nn:Linear", args: {in_features: %d, out_features: 512}, inputs: [{shape: %s}]}
"""


@pytest.mark.slow
@pytest.mark.parametrize("size", ["4k", "256k", "3m"])
def test_a_full_temporary_folder(size):
    if subprocess.run("unshare -rm mount -t tmpfs none .", shell=True, capture_output=True).returncode:
        pytest.skip("this machine does not let a user mount a small file system")
    Path("spec.yaml").write_text(LINEAR % (2048, [1, 2048]) + "target: portable\n")
    Path("small").mkdir()
    script = f"mount -t tmpfs -o size={size} none small && TMPDIR=$PWD/small {shlex.join(QPIPE)} build spec.yaml"
    result = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    assert (result.returncode, "small is full" in result.stderr, "TMPDIR" in result.stderr) == (4, True, True)


def test_a_wrong_declared_shape(cli):
    Path("spec.yaml").write_text(LINEAR % (4, [1, 5]) + "target: portable\n")
    error = cli("build", "spec.yaml").err
    assert "the model fails on the declared inputs, float32[1, 5]" in error
    assert "spec.yaml:2" in error


@pytest.mark.parametrize(
    "line", ['target: "\\e[2J\\a"', 'target: portable\n"\\e]0;x": 1', 'target: portable\nname: "a\\x9b2J\\u202e"']
)
def test_control_characters_do_not_reach_the_terminal(cli, line):
    Path("spec.yaml").write_text(LINEAR % (4, [1, 4]) + line)
    result = cli("build", "spec.yaml")
    assert "\N{REPLACEMENT CHARACTER}" in result.out + result.err
    assert (result.out + result.err).replace("\n", "").isprintable()
