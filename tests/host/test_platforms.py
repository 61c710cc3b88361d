"""On a platform that is not supported, the metadata and the first message say so."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from qpipe.host.client import SERVER
from qpipe.host.platforms import PYTHONS
from tests.pipeline.test_session import run
from tests.pipeline.trivial import Echo
from tests.support import ROOT

# The libraries are loaded first, since they would look for the rest of Windows.
WINDOWS = (
    "sys.platform = 'win32'; sys.modules['fcntl'] = None; del signal.SIGKILL, signal.SIGHUP, signal.SIGXCPU, os.fork"
)
LATER_PYTHON = "sys.version_info = (3, 14, 0)"


@pytest.mark.parametrize(("platform", "name"), [(WINDOWS, "Windows"), (LATER_PYTHON, "Python 3.14")], ids=["os", "py"])
def test_the_first_message_names_the_platform(platform, name):
    def attempt(code):
        program = f"import os, signal, sys, typer; {platform}; {code}"
        return subprocess.run([sys.executable, "-c", program, "build", "a.yaml"], capture_output=True, text=True)

    command = attempt("import qpipe.__main__")
    assert (command.returncode, command.stderr.startswith(f"error: qpipe does not run on {name}")) == (3, True)
    assert f"ToolError: qpipe does not run on {name}" in attempt("from qpipe import build").stderr


def test_the_metadata_names_the_same_pythons():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = [minor for minor in range(30) if f"3.{minor}" in SpecifierSet(project["requires-python"])]
    listed = [int(x.rpartition(".")[2]) for x in project["classifiers"] if "Python :: 3." in x]
    assert allowed == listed == [minor for _, minor in PYTHONS]


@pytest.mark.slow
def test_a_long_job_needs_nothing_that_macos_lacks(tmp_path, monkeypatch, own_cache):
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.waitid\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    monkeypatch.setenv("QPIPE_START_METHOD", "spawn")
    try:
        assert run(Echo(text="done", seconds=1.5)) == ("done", True)
    finally:
        SERVER.stop()
