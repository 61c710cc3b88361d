"""What `qpipe init` proposes, and the boards that it knows. The README's and the tutorial's tests build its specs."""

import dataclasses
import re
from pathlib import Path

import pytest

import qpipe
from qpipe import targets
from qpipe.checks.budget import Budget
from qpipe.pipeline import project
from qpipe.spec import merging
from qpipe.spec.boards import boards
from qpipe.targets import Target
from tests.support import ROOT


@pytest.fixture
def init(cli, digits):
    def run(*flags, source="digits/model.py:Digits"):
        result = cli("init", source, *flags)
        assert result.status == 0, result.err
        return project.load("qpipe.yaml")

    return run


@pytest.mark.parametrize(
    ("flags", "name", "runtime", "io"),
    [
        ("--target cortex-m4", "cortex-m4", "standalone", "int8"),
        ("--target Cortex-M0+", "cortex-m0plus", "standalone", "int8"),
        ("--target cortex-m4 --runtime executorch", "cortex-m4", "executorch", "float"),
        ("--board Nucleo_F401RE", "cortex-m4", "standalone", "int8"),
        ("--board nrf52840-dk --runtime executorch", "cortex-m4", "executorch", "float"),
        ("--board corstone-300", "ethos-u55-128", "standalone", "int8"),
        ("--target ethos-u85-256 --runtime standalone", "ethos-u85-256", "standalone", "int8"),
        ("--target xnnpack", "xnnpack", "executorch", "float"),
        ("--target portable", "portable", "executorch", "float"),
        # The manual of 0.3.0 inspects the .pte of this spec.
        ("--target ethos-u55-128", "ethos-u55-128", "executorch", "float"),
        ("", "ethos-u55-128", "executorch", "float"),
    ],
)
def test_the_runtime_and_the_ports(init, flags, name, runtime, io):
    spec = init(*flags.split()).spec
    assert (spec.target.name, spec.target.runtime, spec.io) == (name, runtime, io)


def test_a_saved_graph_keeps_float_ports(init):
    Path("net.pt2").touch()
    spec = init("--target", "cortex-m4", source="net.pt2").spec
    assert (spec.target.runtime, spec.io) == ("standalone", "float")


@pytest.mark.parametrize(("differences", "runtime"), [({}, "standalone"), ({"backend": "acme:Own"}, "executorch")])
def test_a_plugins_board_keeps_a_backend_of_its_own(init, monkeypatch, differences, runtime):
    board = dataclasses.replace(Target.like("cortex-m4", "acme"), **differences)
    monkeypatch.setitem(targets.targets(), "acme", board)
    assert init("--target", "acme").spec.target.runtime == runtime


@pytest.mark.parametrize("name", boards())
def test_a_board_gives_what_its_preset_does(init, name):
    written = init("--board", name)
    Path("extended.yaml").write_text(
        f"qpipe: 1\nextends: preset:{name}\nmodel: digits/model.py:Digits\ndata: {{calibration: random}}\n"
    )
    extended = project.load("extended.yaml")
    assert written.spec.target.model_dump(exclude={"runtime"}) == extended.spec.target.model_dump(exclude={"runtime"})
    assert written.check(Budget) == extended.check(Budget)
    assert written.spec.target.is_standalone == bool(targets.under("standalone", extended.spec.target.kind))
    if written.check(Budget).is_set:
        assert "Your own application needs flash and RAM too" in Path("qpipe.yaml").read_text()


@pytest.mark.parametrize("flags", ["--target cortex-m4", "--board raspberry-pi-pico", "--target ethos-u55-128"])
def test_the_keys_in_comments_are_valid(init, flags):
    init(*flags.split())
    text = re.sub(r"(?m)^( *)# ( *(checks|accuracy|budget|clock|outputs):)", r"\1\2", Path("qpipe.yaml").read_text())
    Path("qpipe.yaml").write_text(text)
    loaded = project.load("qpipe.yaml")
    assert loaded.check(Budget).total_ram
    assert "html" in loaded.spec.outputs


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--board", "nucleo-l467rg"], 'did you mean "nucleo-l476rg"?'),
        (["--board", "nano"], "choose from: arduino-nano-33-ble ("),
        (["--board", ""], "`qpipe targets` lists the boards"),
        (["--board", "int8"], 'unknown board "int8"'),
        (["--board", "cortex-m4"], "write --target cortex-m4"),
        (["--board", "nrf52840-dk", "--target", "cortex-m4"], "give one of them"),
        (["--target", "xnnpack", "--runtime", "standalone"], "xnnpack has no standalone runtime"),
        (["--runtime", "standalon"], "standalone"),
    ],
)
def test_a_refusal_writes_nothing(cli, digits, flags, words):
    result = cli("init", "digits/model.py:Digits", *flags)
    assert (result.status, Path("qpipe.yaml").exists()) == (2, False)
    assert words in result.err


def test_targets_and_the_manual_list_the_same_boards(cli):
    listed = cli("targets", "--json").json["boards"]
    assert {board["name"] for board in listed} < set(merging.presets())
    assert re.search(r"nucleo-l476rg +cortex-m4 +80MHz +1MiB +96KiB", cli("targets").out)
    page = (ROOT / "docs/commands.md").read_text()
    rows = re.findall(r"(?m)^\| `(\S+)` \| `(\S+)` \| (\w+) \| (\w+) \| (\w+) \|", page)
    assert sorted(rows) == sorted(tuple(board.values()) for board in listed if board["flash"])


@pytest.mark.slow
def test_a_board_refuses_a_model_that_does_not_fit_it(init):
    Path("wide.py").write_text("from torch import nn\n\ndef wide():\n    return nn.AvgPool2d(8)\n")
    init("--board", "nucleo-f401re", "--input", "1,1,320,320", source="wide.py:wide")
    errors = [found for found in qpipe.build("qpipe.yaml").findings if found.severity == "error"]
    assert [found.check for found in errors] == ["budget"]
    assert errors[0].message.endswith("bytes of RAM in all, and the budget is 98,304")
