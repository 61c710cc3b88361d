"""What runs again follows what changed, and a stale entry is never used."""

import json
import os
import py_compile
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

import qpipe
from qpipe.api import finish
from qpipe.cache.keys import file_digest
from qpipe.pipeline.builder import Build
from qpipe.pipeline.project import load
from qpipe.pipeline.session import Session
from qpipe.spec import sections
from tests.support import QPIPE, ROOT, Steps, finding, rerun

EVERYTHING = ["export", "quantize", "lower", "serialize", "verify"]
MODEL = """
import json, os, pathlib, torch
from helper import WIDTH

def net(bias=True):
    depth = json.loads(pathlib.Path("config.json").read_text())["depth"] + int(os.environ.get("EXTRA_LAYERS", 0))
    module = torch.nn.Sequential(torch.nn.Linear(4, WIDTH, bias), *(torch.nn.Tanh() for _ in range(depth)))
    module.first = lambda x: module[0](x)
    return module
"""


@pytest.fixture
def project(tmp_path, own_cache):
    home = tmp_path / "project"
    home.mkdir()
    rng = np.random.default_rng(0)
    for name in ("calibration", "evaluation", "other"):
        np.savez(home / f"{name}.npz", x=rng.normal(size=(16, 4)).astype(np.float32), y=rng.integers(4, size=16))
    save_file(
        {"0.weight": np.eye(4, dtype=np.float32), "0.bias": np.zeros(4, np.float32)}, home / "weights.safetensors"
    )
    spec = {
        "qpipe": 1,
        "model": {"source": "model.py:net", "inputs": [{"name": "x", "shape": [1, 4]}], "hermetic": True},
        "data": {"calibration": "calibration.npz", "evaluation": "evaluation.npz"},
        "target": "ethos-u55-128",
    }
    files = {
        "model.py": MODEL,
        "helper.py": "WIDTH = 4\n",
        "config.json": '{"depth": 1}',
        "spec.yaml": yaml.safe_dump(spec),
    }
    files |= {
        "hooks.py": "def nothing(module): pass\ndef score(outputs, labels): return 1\n",
        "other.py": MODEL.replace("Tanh", "ReLU"),
    }
    for name, text in files.items():
        (home / name).write_text(text)
    return home / "spec.yaml"


CHANGES = {
    "name=renamed": [],
    "seed=1": EVERYTHING,
    "model.source=project/other.py:net": EVERYTHING,
    "model.args.bias=false": EVERYTHING,
    "model.weights=project/weights.safetensors": EVERYTHING,
    "model.inputs=[{name: x, shape: [2, 4]}]": EVERYTHING,
    "model.hermetic=false": ["export"],
    "model.depends=[project/other.npz]": ["export"],  # the same graph comes out, so nothing after it runs
    "methods.first={inputs: [{shape: [1, 4]}], data: {calibration: project/other.npz}}": EVERYTHING,
    "data.calibration.limit=8": EVERYTHING[1:],
    "data.evaluation=project/other.npz": ["export", "verify"],  # the code may read any file that the spec names
    "data.evaluation.labels=y": ["verify"],
    "target.name=ethos-u55-64": ["serialize", "verify"],
    "target.name=ethos-u65-256": ["serialize", "verify"],
    "target.name=ethos-u85-256": EVERYTHING[1:],
    "target.cpu=cortex-m85": [],
    "target.isa=dsp": [],
    "target.system_config=Ethos_U55_Deep_Embedded": ["serialize", "verify"],
    "target.memory_mode=Sram_Only": ["serialize", "verify"],
    "target.optimise=size": ["serialize", "verify"],
    "target.vela_flags=[--disable-chaining]": ["serialize", "verify"],
    "quantizer.scheme=a16w8": EVERYTHING[1:],
    "quantizer.weight_bits=6": EVERYTHING[1:],
    "quantizer.recover=on": EVERYTHING[1:],
    "quantizer.per_channel=false": EVERYTHING[1:],
    "quantizer.observer=minmax": EVERYTHING[1:],
    "quantizer.io=int8": EVERYTHING[1:],
    "quantizer.overrides=[{op: tanh, scheme: float}]": EVERYTHING[1:],
    "partitioner.keep_on_cpu=[{op: tanh}]": EVERYTHING[1:],
    "fixes.disable=[pooling]": ["quantize"],
    "fixes.options.large-mask.leak=0.1": ["quantize"],
    "fixes.disable=[float-boundary]": ["lower"],
    "checks.accuracy.max_drop=0.5": [],
    "verify.metric=project/hooks.py:score": ["export", "verify"],
    "outputs=[c-array, junit]": [],
    "firmware.section=.flash": [],
    "interface.inputs.x.dtype=uint8": EVERYTHING[1:],
    "goal=flash": [],
    "firmware.overlay=true": ["serialize", "verify"],
}


@pytest.mark.slow
def test_each_field_reruns_exactly_its_stages(project, cli):
    assert {setting.partition("=")[0].partition(".")[0] for setting in CHANGES} == set(sections.Spec.model_fields) - {
        "qpipe"
    }
    assert rerun(qpipe.build(project)) == EVERYTHING
    actual = {setting: rerun(qpipe.build(project, set=[setting])) for setting in CHANGES}
    assert actual == CHANGES


@pytest.mark.slow
def test_cortex_m_cores_share_their_quantization(project):
    qpipe.build(project, set=["target=cortex-m55"])
    assert rerun(qpipe.build(project, set=["target=cortex-m85"])) == []
    assert rerun(qpipe.build(project, set=["target=cortex-m4"])) == EVERYTHING[2:]


def edit_unnoticeably(path, change):
    before, data = path.stat(), change(path.read_bytes())
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_an_edit_that_keeps_size_and_mtime_is_seen(project, cli, monkeypatch):
    helper = project.with_name("helper.py")
    py_compile.compile(helper)  # which Python would go on trusting
    first = qpipe.build(project)
    edit_unnoticeably(helper, lambda text: text.replace(b"4", b"5"))
    assert cli("plan", project).out.splitlines()[0].split() == ["export", "runs", "helper.py", "changed"]
    assert qpipe.build(project).outputs[0].shape == [1, 5]
    edit_unnoticeably(helper, lambda text: text.replace(b"5", b"4"))
    assert (rerun(again := qpipe.build(project)), again.pte) == ([], first.pte)

    edit_unnoticeably(project.with_name("calibration.npz"), lambda _: project.with_name("other.npz").read_bytes())
    assert rerun(qpipe.build(project)) == EVERYTHING
    edit_unnoticeably(project.with_name("config.json"), lambda text: text.replace(b"1", b"2"))
    assert rerun(qpipe.build(project, set=["model.hermetic=false"])) == EVERYTHING
    monkeypatch.setenv("EXTRA_LAYERS", "1")
    assert rerun(qpipe.build(project, set=["model.hermetic=false"])) == EVERYTHING


@pytest.mark.slow
def test_a_comment_runs_only_export_and_findings_show_the_new_line(own_cache):
    home = Path(shutil.copytree(ROOT / "recipes" / "conv-relu-cat", "net"))
    spec = home / "conv-relu-cat.yaml"

    def built():
        with Session(progress=(ran := Steps())) as session:
            work = Build(load(spec, ["fixes=none", "outputs=[html]"]), session)
            report = finish(work, Path("out"))
        line = finding(report, "unfused-activation").origin.line
        assert f"model.py:{line}" in Path(report.folder, "report.html").read_text()
        return line, set(ran.names) - {"calibration", "evaluation"}

    line, _ = built()
    (home / "model.py").write_text("# One.\n# Two.\n" + (home / "model.py").read_text())
    assert built() == (line + 2, {"export"})


@pytest.mark.slow
def test_an_array_is_made_once_and_a_file_that_is_there_is_left_alone(project, own_cache):
    def built(out):
        qpipe.build(project, set=["outputs=[c-array]"], out=out)
        return [
            (file.stat().st_ino, file.read_bytes()) for file in (*own_cache.rglob("array.txt"), Path(out, "spec.c"))
        ]

    (cached, written), again, (_, elsewhere) = built("one"), built("one"), built("two")
    assert again == [cached, written]
    assert elsewhere[1] == written[1] == cached[1]


@pytest.mark.slow
def test_what_a_hermetic_fix_imports_counts(project):
    project.with_name("hooks.py").write_text("import tuning\ndef nothing(module): pass\n")
    project.with_name("tuning.py").write_text("A = 1")
    qpipe.build(project, set=["fixes.enable=project/hooks.py:nothing"])
    project.with_name("tuning.py").write_text("A = 2")
    assert "quantize" in rerun(qpipe.build(project, set=["fixes.enable=project/hooks.py:nothing"]))


@pytest.mark.slow
def test_plan_names_the_input_that_changed(project, cli):
    qpipe.build(project)
    stages = cli("plan", project, "--json", "--set", "quantizer.observer=minmax").json["stages"]
    assert [(x["name"], x["cached"]) for x in stages] == [(name, name == "export") for name in EVERYTHING]
    assert (stages[1]["reasons"], stages[2]["reasons"]) == (["quantizer.observer changed"], ["quantize runs"])


@pytest.mark.slow
def test_a_moved_project_hits_and_needs_no_torch(project, tmp_path):
    first = qpipe.build(project)
    moved = shutil.move(project.parent, tmp_path / "a" / "moved project")
    Path("blocked/torch").mkdir(parents=True)
    Path("blocked/torch/__init__.py").write_text("raise ImportError")
    command = [*QPIPE, "build", moved / "spec.yaml", "--json", "--set", "checks.budget.pte=100"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": "blocked"})
    report = json.loads(result.stdout)
    assert (result.returncode, report["findings"][0]["check"], report["pte"]["sha256"]) == (
        1,
        "budget",
        first.pte.sha256,
    )


@pytest.mark.slow
def test_the_same_bytes_from_another_folder_hash_seed_and_core_count(project, tmp_path):
    first = qpipe.build(project, set=["target=tosa-1.0+int"])
    copy = shutil.copytree(project.parent, tmp_path / "elsewhere")
    environment = os.environ | {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "4"}
    subprocess.run(
        [*QPIPE, "build", "spec.yaml", "--no-cache", "--set", "target=tosa-1.0+int"],
        cwd=copy,
        env=environment,
        check=True,
        capture_output=True,
    )
    assert (copy / "build/spec/spec.pte").read_bytes() == (data := Path(first.pte.path).read_bytes())
    assert str(tmp_path).encode() not in data


@pytest.mark.slow
def test_lock_file(project, cli):
    assert cli("build", project, "--locked").status == 3
    assert cli("build", project, "--lock").status == 0
    lock = project.with_suffix(".lock")
    written = json.loads(lock.read_text())
    assert set(written["inputs"]) == {"model.py", "helper.py", "calibration.npz", "evaluation.npz"}
    assert cli("build", project, "--locked", "--set", "model.hermetic=false").status == 0

    def refusal(*arguments):
        result = cli("build", project, "--locked", "--out", "locked", *arguments)
        assert (result.status, Path("locked").exists()) == (3, False)
        return result.err

    assert 'target.name is "ethos-u55-64", locked at "ethos-u55-128"' in refusal("--set", "target=ethos-u55-64")
    for change, text in (
        ({"tools": written["tools"] | {"torch": "1.0"}}, "locked at 1.0"),
        ({"pte": "0" * 64}, "the .pte's sha256"),
    ):
        lock.write_text(json.dumps(written | change))
        assert text in refusal()
    # Earlier releases listed every file that the code read.
    config = project.with_name("config.json")
    lock.write_text(json.dumps(written | {"inputs": written["inputs"] | {config.name: file_digest(config)}}))
    assert cli("build", project, "--locked").status == 0
    config.write_text('{"depth":1}')
    assert "config.json has changed" in refusal()
    lock.write_text(json.dumps(written))
    project.with_name("helper.py").write_text("WIDTH = 4  # a comment\n")
    assert "helper.py has changed" in refusal()
