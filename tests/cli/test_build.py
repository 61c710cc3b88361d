"""What `qpipe build` prints and leaves behind."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe.cache.keys import file_digest

U55 = "ethos-u55-128"


@pytest.mark.parametrize(
    "arguments", [["--help"], ["validate", "model.yaml"], ["explain", "pooling"], ["plan", "model.yaml"]]
)
def test_the_driver_imports_no_torch(spec, arguments):
    spec(target=U55)
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qpipe", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "executorch", "numpy"}


@pytest.mark.slow
def test_json_is_all_that_goes_to_stdout(cli, spec, own_cache):
    result = cli("build", spec(target=U55), "--json", "-v")
    assert result.json == json.loads(Path("build/model/report.json").read_text())
    assert result.json["pte"]["sha256"] == file_digest(Path(result.json["pte"]["path"]))
    assert {"top1", "sqnr_db", "delegates", "npu_cycles", "ram_bytes", "pte_bytes"} < set(result.json["metrics"])
    assert {name for name, value in result.json["metrics"].items() if value is not None} == set(
        result.json["provenance"]
    )
    assert "Network summary" in result.err


@pytest.mark.slow
def test_the_toolchains_output_goes_to_the_log(cli, spec, own_cache):
    result = cli("build", spec("cases:conv_relu_cat", U55))
    assert "Network summary" not in result.out + result.err
    assert "Network summary" in Path("build/model/build.log").read_text()
    assert "requantize-activation at" in result.out
    assert "qpipe's interpreter for the Ethos-U command streams" in result.out


def test_an_error_is_json_too(cli, spec):
    result = cli("build", spec(target="cortex-m5"), "--json")
    assert (result.status, result.json["status"], result.json["error"]["location"]["file"]) == (
        2,
        "error",
        "model.yaml",
    )


@pytest.mark.slow
def test_a_failed_build_leaves_the_last_good_files_alone(cli, spec):
    path, out = spec("cases:conv_relu_cat", U55), Path("build/model")
    cli("build", path, "--set", "outputs=[c-array]")
    good = {file: file.read_bytes() for file in out.rglob("[!.]*") if file.is_file()}
    result = cli("build", path, "--set", "fixes=none")
    assert result.status == 1
    assert "error[lowering-mismatch]" in result.out
    assert {file: file.read_bytes() for file in good} == good
    assert json.loads((out / "rejected/report.json").read_text())["pte"]["sha256"] == file_digest(
        out / "rejected/model.pte"
    )

    (out / "notes.txt").write_text("mine")
    cli("build", path, "--set", "target=cortex-m55")
    assert {file.name for file in out.glob("[!.]*")} == {"model.pte", "report.json", "build.log", "notes.txt"}


@pytest.mark.parametrize("built_before", [False, True])
@pytest.mark.parametrize("name", ["model.pte", "report.json"])
def test_a_file_of_the_users_is_never_overwritten(cli, spec, name, built_before):
    Path("out").mkdir()
    if built_before:
        cli("build", spec(), "--out", "out")
    Path("out", name).write_text("mine")
    result = cli("build", spec(), "--out", "out")
    assert (result.status, name in result.err, Path("out", name).read_text()) == (2, True, "mine")


def test_several_specs(cli, spec):
    good, bad = spec(file="a.yaml", name="a"), spec("cases:relu_after_view", file="b.yaml", name="b", fixes="none")
    result = cli("build", good, bad, "--out", "out", "--json")
    assert (result.status, [build["status"] for build in result.json["builds"]]) == (1, ["passed", "failed"])
    assert Path("out/a/a.pte").exists()
    assert cli("build", good, good).status == 2


@pytest.mark.slow
def test_run_gives_the_verified_outputs(cli, digits):
    report = qpipe.build(digits, set={"quantizer.io": "int8"})
    data = digits.with_name("evaluation.npz")
    assert cli("run", "build/digits", data, "--out", "real.npz").status == 0
    real = np.load("real.npz")["output"]
    assert (real.argmax(-1).ravel() == np.load(data)["label"]).mean() == report.metrics["top1"]
    codes = np.array(cli("run", report.pte.path, "--input", data, "--raw", "--json").json["outputs"]["output"])
    assert np.allclose((codes - report.outputs[0].zero_point) * report.outputs[0].scale, real)
    assert cli("run", "build/digits", data, "--out", "real.npz").status == 2


@pytest.mark.slow
def test_a_vgf_graph_that_is_not_behind_the_blob_is_refused(cli, digits, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "")
    qpipe.build(digits, out="other", set={"target": "vgf", "quantizer.per_channel": False})
    qpipe.build(digits, set={"target": "vgf"})
    Path("other/delegates/0.tosa").replace("build/digits/delegates/0.tosa")
    result = cli("run", "build/digits", digits.with_name("evaluation.npz"))
    assert (result.status, "does not compile to the blob" in result.err) == (2, True)


@pytest.mark.slow
def test_diff(cli, digits):
    qpipe.build(digits, out="a")
    qpipe.build(digits, out="b", set={"quantizer.io": "int8"})
    difference = cli("diff", "a", "b/report.json", "--json").json
    assert difference["settings"] == {"quantizer.io": {"a": "float", "b": "int8"}}
    assert difference["operators"]["cortex_m::quantize_per_tensor.out"] == {"a": 1, "b": 0}
    assert "ram_bytes" in cli("diff", "a", "b").out
    assert cli("diff", "a", "a/digits.pte").out == "The programs are identical.\n"
    assert cli("diff", "a", "nowhere").status == 2
