"""A push sends the entries of the specs that it is given, or else of this project, and nothing else."""

import zipfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import yaml

import qpipe
from qpipe.cache import builds
from qpipe.pipeline.session import Session
from tests.pipeline.trivial import Answer, Echo


@pytest.fixture(autouse=True)
def team(own_cache, tmp_path, monkeypatch):
    (folder := tmp_path / "team").mkdir()
    monkeypatch.setenv("QPIPE_REMOTE_CACHE", str(folder))
    return folder


def build(spec, text=None, settings=(), started_in=".", written=""):
    """A trivial one, whose one entry holds a text."""
    (path := Path(spec).absolute()).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(written)
    with chdir(started_in), Session() as session:
        session.run(Echo(text=text or spec), "export")
        builds.record(session.store, path, settings, session.entries)


@pytest.fixture
def pushed(cli, team):
    def push(folder, *specs):
        with chdir(folder):
            assert cli("cache", "push", *specs).status == 0
        return {Answer.model_validate_json(zipfile.ZipFile(x).read("facts.json")).text for x in team.rglob("*.zip")}

    return push


@pytest.mark.parametrize(
    ("marks", "folder", "sent"),
    [
        ([], "work/demo", {"work/demo/a.yaml"}),
        ([], "work", set()),
        (["work/demo/.git"], "work/demo", {"work/demo/a.yaml", "work/demo/models/b.yaml"}),
        (["work/demo/.git", "work/clinic/.git"], "work", set()),
        (["work/.git"], "work/demo/models", {"work/demo/models/b.yaml"}),
        (["work/.git", "work/clinic/pyproject.toml"], "work", {"work/demo/a.yaml", "work/demo/models/b.yaml"}),
    ],
)
def test_what_counts_as_this_project(marks, folder, sent, pushed):
    for spec in ("work/demo/a.yaml", "work/demo/models/b.yaml", "work/clinic/c.yaml", "work-2/d.yaml"):
        build(spec, started_in=Path(spec).parent)
    for mark in marks:
        Path(mark).touch()
    assert pushed(folder) == sent


def test_a_spec_that_was_built_from_here_counts_unless_it_lies_elsewhere(pushed):
    build("demo/models/a.yaml", started_in="demo")
    build("clinic/b.yaml", started_in="demo")
    assert pushed("demo") == {"demo/models/a.yaml"}


def test_named_specs_are_all_that_is_sent(pushed, cli):
    for spec in ("a.yaml", "b.yaml", "elsewhere/c.yaml"):
        build(spec)
    assert pushed("elsewhere", "../a.yaml", "c.yaml") == {"a.yaml", "elsewhere/c.yaml"}
    result = cli("cache", "push", "b.yaml", "unbuilt.yaml")
    assert (result.status, "no build of unbuilt.yaml" in result.err) == (2, True)


def test_only_the_last_build_with_each_setting_is_sent(pushed):
    build("a.yaml", "of the project that was here", ["seed=2"], written="another spec")
    build("a.yaml", "replaced samples")
    build("a.yaml", "plain")
    build("a.yaml", "with a setting", ["seed=1"])
    assert pushed(".") == {"plain", "with a setting"}


def test_a_push_with_nothing_built_says_so(cli):
    result = cli("cache", "push")
    assert (result.status, "no build of this folder's project" in result.err) == (0, True)


@pytest.mark.slow
def test_real_builds_and_sweeps_keep_another_projects_samples_at_home(team, cli, monkeypatch):
    samples = {name: np.random.default_rng(len(name)).normal(size=(16, 4)).astype("f4") for name in ("clinic", "demo")}
    model = {"source": "torch.nn:Linear", "args": {"in_features": 4, "out_features": 2}, "inputs": [{"shape": [1, 4]}]}
    for name, values in samples.items():
        Path(name).mkdir()
        np.save(f"{name}/samples.npy", values)
        spec = {"qpipe": 1, "model": model, "data": {"calibration": "samples.npy"}, "target": "xnnpack"}
        Path(name, "net.yaml").write_text(yaml.safe_dump(spec))
    Path("demo/sweep.yaml").write_text(yaml.safe_dump({"qpipe": 1, "base": "net.yaml", "axes": {"seed": [0]}}))
    qpipe.build("clinic/net.yaml")
    qpipe.sweep("demo/sweep.yaml")
    monkeypatch.chdir("demo")
    assert cli("cache", "push", "--json").json["specs"] == [str(Path("sweep.yaml").absolute())]
    sent = b"".join(x.read(name) for x in map(zipfile.ZipFile, team.rglob("*.zip")) for name in x.namelist())
    assert {name: values[0].tobytes() in sent for name, values in samples.items()} == {"clinic": False, "demo": True}

    monkeypatch.setenv("QPIPE_CACHE_DIR", "another machine's")
    assert [stage.name for stage in qpipe.build("net.yaml").stages if not stage.cached] == ["export"]
