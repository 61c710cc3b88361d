"""A pass, a backend and a board, each added from one file outside the package."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

import qpipe
from qpipe import plugins, targets
from qpipe.spec.targets import Target
from tests.support import QPIPE, applied, status

HERE = Path(__file__).parent
MODELS = """
import torch
class Gained(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 1.001
class Rectified(torch.nn.Module):
    def forward(self, x):
        return x.neg().relu()
class Twice(torch.nn.Module):
    def forward(self, x):
        return x.neg().relu().neg()
"""


def write_spec(model, target, args=None, **keys):
    Path("models.py").write_text(MODELS)
    source = {"source": f"models.py:{model}", "args": args, "inputs": [{"shape": [1, 8]}]}
    Path(f"{model}.yaml").write_text(yaml.safe_dump({"qpipe": 1, "model": source, "target": target, **keys}))
    return f"{model}.yaml"


@pytest.fixture
def gained():
    shutil.copy(HERE / "toy_pass.py", ".")
    sizes, fixes = {"in_features": 8, "out_features": 4}, {"enable": ["toy_pass.py:DropGain"]}
    return write_spec("Gained", "portable", sizes, fixes=fixes)


def test_a_pass_with_an_option(gained):
    assert "aten::mul.out" in qpipe.build(gained).operators
    report = qpipe.build(gained, set={"fixes.options.drop-gain.tolerance": 0.01})
    assert (report.passed, "aten::mul.out" in report.operators) == (True, False)
    assert [(fix.name, fix.notes) for fix in report.fixes] == [("drop-gain", ["a gain of 1.001 is lost"])]


def test_a_wrong_option_is_located(gained, cli):
    for setting, message in {
        "drop-gain.tolerance=-1": "should be greater than 0",
        "drop-gain.tolerence=1": 'did you mean "tolerance"',
        "drop-gian.tolerance=1": 'did you mean "drop-gain"',
        "large-mask.laek=1": 'did you mean "leak"',
    }.items():
        result = cli("build", gained, "--set", f"fixes.options.{setting}")
        assert (result.status, message in result.err, "--> --set" in result.err) == (2, True, True), result.err


def test_verbose_says_why_a_pass_declined_even_from_the_cache(gained, cli):
    line = "drop-gain declined mul at models.py:5: its gain is 1.001\n"
    assert line not in cli("build", gained).err
    assert line in cli("build", gained, "-v").err
    assert line in Path("build/Gained/build.log").read_text()


def test_the_graph_is_dumped_after_each_pass(gained, cli):
    Path("graphs").mkdir()
    Path("graphs/notes.txt").write_text("mine")
    plain = qpipe.build(gained, set=(options := {"fixes.options.drop-gain.tolerance": 0.01}))
    assert qpipe.build(gained, set=options, dump_graphs="graphs").pte == plain.pte
    dumps = {file.name: "mul" in file.read_text() for file in sorted(Path("graphs").glob("*.graph.txt"))}
    assert list(dumps.items())[:2] == [("000-float.graph.txt", True), ("001-float-drop-gain.graph.txt", False)]
    assert list(dumps)[-1] == f"{len(dumps) - 1:03d}-edge-initial-state.graph.txt"

    Path("toy_pass.py").write_text("def DropGain(module): raise KeyError")
    assert cli("build", gained, "--dump-graphs", "graphs").status == 4
    assert {file.name for file in Path("graphs").glob("[!.]*")} == {"000-float.graph.txt", "notes.txt"}


@pytest.mark.slow
def test_a_backend_with_its_own_delegate():
    (metadata := Path("site/toy-1.dist-info")).mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[qpipe.targets]\ntoy = toy_backend:TOY\n")
    shutil.copy(HERE / "toy_backend.py", "site")
    specs = [write_spec(model, "toy", outputs=["c-array", "html"]) for model in ("Rectified", "Twice")]
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    result = subprocess.run([*QPIPE, "build", *specs, "--json"], env=environment, capture_output=True)
    right, wrong = (qpipe.Report.model_validate(x) for x in json.loads(result.stdout)["builds"])

    assert (right.findings, [x.backend for x in right.delegates], right.operators) == ([], ["ToyDelegate"], {})
    assert status(right, "delegate-boundary") == status(right, "lowering-mismatch") == "passed"
    assert (right.metrics["sqnr_db"], "the toy's simulator" in right.provenance["sqnr_db"]) == (200, True)
    assert (right.metrics["npu_cycles"], right.provenance["npu_cycles"][:14]) == (16, "Toy's estimate")
    assert "BACKEND_LIBRARIES toy_driver" in Path("build/Rectified/Rectified.cmake").read_text()
    assert [finding.check for finding in wrong.findings] == ["lowering-mismatch"]


@pytest.fixture
def with_board(monkeypatch):
    """A board needs no code in the worker, so only this process has to know of it."""

    def add(board):
        monkeypatch.setattr(plugins, "load", lambda group: [board] if group == "targets" else [])
        targets.targets.cache_clear()

    yield add
    targets.targets.cache_clear()


@pytest.mark.parametrize(
    ("board", "model"),
    [
        (
            Target("my-board", "ethos-u", "qpipe.worker.backends.ethos_u:EthosU", hardware="ethos-u55-128"),
            "narrow_input",
        ),
        (Target.like("cortex-m55", "my-board"), "relu_after_view"),
    ],
)
def test_a_board_of_a_built_in_family(with_board, build, board, model):
    expected = build(f"cases:{model}", board.hardware)
    with_board(board)
    report = build(f"cases:{model}", "my-board")
    assert (report.target, report.findings, report.pte.sha256) == ("my-board", [], expected.pte.sha256)
    assert (report.checks, applied(report)) == (expected.checks, applied(expected))
    assert qpipe.check(report.pte.path, "my-board").passed


@pytest.mark.parametrize("like", ["ethos-u55-128", "cortex-m4", "tosa-1.0+int"])
def test_a_board_has_to_say_what_is_on_it(with_board, spec, cli, like):
    model = targets.find(like)
    with_board(Target("my-board", model.family, model.backend))
    result = cli("validate", spec(target="my-board"))
    assert (result.status, "hardware=" in result.err, like in result.err) == (3, True, True)
    assert cli("validate", spec(target=like)).status == 0
