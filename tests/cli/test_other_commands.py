import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import qpipe
from qpipe.spec import merging, reader
from tests import generated
from tests.support import QPIPE, ROOT, install


@pytest.mark.parametrize("name", generated.files())
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text() == generated.files()[name], "run `make generate`"


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*/*.yaml")), ids=lambda path: path.name)
def test_the_schemas_accept_the_recipes_and_not_a_typo(cli, path):
    schema, document = cli("schema", "sweep" if path.stem == "sweep" else "spec").json, reader.read(path).plain()
    jsonschema.validate(document, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"quantiser": "none"}, schema)


@pytest.mark.slow
def test_init_writes_a_spec_that_builds(cli, digits):
    arguments = [
        "init",
        "digits/model.py:Digits",
        "--target",
        "Cortex-M4",
        "--input",
        "1,1,8,8",
        "--weights",
        "digits/weights.safetensors",
    ]
    assert cli(*arguments).status == 0
    text = Path("qpipe.yaml").read_text()
    assert Path(text.partition("\n")[0].partition("$schema=file://")[2]).is_file()
    assert [found.check for found in qpipe.build("qpipe.yaml").findings] == ["calibration-data"]
    assert (cli(*arguments).status, Path("qpipe.yaml").read_text()) == (2, text)
    assert cli("init", "missing.py:Net", "--out", "other.yaml").status == 2


def test_look_ups(cli):
    assert "kernel_sum" in cli("explain", "isa-contract").out
    assert "Satisfies: `cpu-fallback`" in cli("explain", "wide-stride").out
    assert (typo := cli("explain", "isa-contracts")).status == 2
    assert "isa-contract" in typo.err
    listed = cli("targets", "--json").json
    assert {"ethos-u85-2048", "cortex-m35p", "portable"} < {target["name"] for target in listed["targets"]}
    assert [preset["name"] for preset in listed["presets"]] == list(merging.presets())


@pytest.mark.slow
def test_doctor(cli, monkeypatch):
    assert cli("doctor").status == 0
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = cli("doctor", "--json")
    assert (result.status, [x["name"] for x in result.json["checks"] if x["status"] == "failed"]) == (
        3,
        ["C++ compiler", "a verified build"],
    )


def test_shell_completion():
    asked = {"_QPIPE_COMPLETE": "complete_bash", "COMP_WORDS": "qpipe check --target cortex-m5", "COMP_CWORD": "3"}
    assert subprocess.run(QPIPE, env=os.environ | asked, capture_output=True, text=True).stdout.split() == [
        "cortex-m55"
    ]


def test_sweep_is_the_function_whatever_was_imported_first():
    code = "import qpipe.sweep.space, qpipe; from qpipe.sweep import runner; assert callable(qpipe.sweep)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_installed_copy_builds_outside_the_checkout(digits, tmp_path, how):
    for name in ("qpipe", "configs", "schemas"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    if how == "wheel":
        subprocess.run([sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "source"], check=True)
        environment = install(next(Path("source/dist").glob("*.whl")), "site")
    else:
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
            subprocess.run([*git, *arguments], check=True)
        environment = install(f"git+file://{tmp_path}/source", "site")
    shutil.rmtree("source")

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "site/bin/qpipe", *arguments], env=environment, check=True, capture_output=True
        )

    digits.write_text(digits.read_text() + "extends: preset:corstone-300\noutputs: [c-array, html]\n")
    run("build", digits, "--no-cache", "--set", "data.evaluation.limit=8")
    run("init", "digits/model.py:Digits")
    assert {"digits.pte", "digits.h", "report.html"} < {file.name for file in Path("build/digits").iterdir()}
    assert f"{tmp_path}/site/qpipe/schemas/spec.schema.json" in Path("qpipe.yaml").read_text()
    assert Path("site/qpipe/schemas/spec.schema.json").exists()
