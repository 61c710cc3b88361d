"""A folder is for one program, and no command takes another build's report for the one that it was given."""

import shutil
from pathlib import Path

import pytest
import yaml

import qpipe
from qpipe.outputs.folder import Folder

GATE = "--fail-on", "pte_bytes:+5%"


def write(name="net", outputs=2, **keys):
    model = {"source": "torch.nn:Linear", "args": {"in_features": 4, "out_features": outputs}}
    spec = {"qpipe": 1, "name": name, "model": model | {"inputs": [{"shape": [1, 4]}]}, "target": "portable"}
    Path("s.yaml").write_text(yaml.safe_dump(spec | keys))
    return "s.yaml"


@pytest.fixture
def built():
    qpipe.build(write(outputs=2))
    shutil.copy("build/net/report.json", "baseline.json")
    return Path("build/net")


def test_a_program_has_to_be_the_one_that_the_report_describes(cli, built):
    shutil.copy(built / "net.pte", built / "copy.pte")
    assert cli("diff", built / "copy.pte", built / "net.pte", *GATE).status == 0
    assert "does not exist" in cli("diff", built / "typo.pte", built).err
    (built / "net.pte").write_bytes(b"another")
    for second in (built, built / "net.pte"):
        assert "is not the program that" in cli("diff", "baseline.json", second, *GATE).err


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({"checks": {"budget": {"pte": 10}}}, 1),
        ({"target": "cortex-m5"}, 2),
        ({"data": {"evaluation": "s.yaml"}}, 2),
        ({"model": "torch.nn:Linear"}, 2),
    ],
    ids=["failed", "invalid", "bad data", "bad model"],
)
def test_the_gate_never_passes_on_the_build_before_the_last(cli, built, keys, status):
    assert cli("build", write(**keys)).status
    assert [cli("diff", "baseline.json", x, *GATE).status for x in (built, built / "report.json")] == [status] * 2
    assert cli("diff", "baseline.json", built / "net.pte", *GATE).status == 2
    assert cli("diff", built, "baseline.json", *GATE).status == 0
    qpipe.build(write())
    assert cli("diff", "baseline.json", built, *GATE).status == 0


def test_a_spec_that_is_not_yaml_is_recorded_too(cli, built):
    Path("s.yaml").write_text("[")
    with pytest.raises(qpipe.UsageError):
        qpipe.build("s.yaml", out=built)
    assert "did not finish" in cli("diff", "baseline.json", built, *GATE).err


def test_a_second_program_or_a_sweep_leaves_the_first_alone(cli, built):
    before = {file: file.read_bytes() for file in built.iterdir()}
    Path("sweep.yaml").write_text("{qpipe: 1, base: s.yaml, axes: {seed: [1, 2]}}")
    for arguments in (("build", write("other")), ("sweep", "sweep.yaml")):
        result = cli(*arguments, "--out", built)
        assert (result.status, "holds net.pte" in result.err) == (2, True)
    assert cli("build", write("other", target="none"), "--out", built).status == 2
    assert {file: file.read_bytes() for file in built.iterdir()} == before


@pytest.mark.parametrize("first", [("a.pte", "a.c"), ("results.json", "results.csv")])
def test_a_folder_is_free_once_the_first_result_is_gone(first):
    Folder(Path("out"), first[0]).write(dict.fromkeys(first, b"1"))
    for name in first:
        with pytest.raises(qpipe.UsageError, match=f"holds {first[0]}"):
            Folder(Path("out"), "b.pte").write({"b.pte": b"2"})
        Path("out", name).unlink()
    Folder(Path("out"), "b.pte").write({"b.pte": b"2"})
    assert Path("out/b.pte").read_bytes() == b"2"
