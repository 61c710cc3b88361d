"""`--watch` misses no edit, and ignores files that are not inputs."""

import shutil
import threading
from pathlib import Path

import pytest

from qpipe import UsageError
from qpipe.errors import Location
from qpipe.pipeline import project, watch
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session

FILES = {
    "spec.yaml": "extends: middle.yaml\nqpipe: 1\ntarget: portable\nmodel: {source: model.py:net, depends: runs}",
    "middle.yaml": "extends: base.yaml",
    "base.yaml": "target: xnnpack",
    "model.py": "",
    "runs/first/a": "",
}


@pytest.fixture
def watcher():
    Path("runs/first").mkdir(parents=True)
    Path("runs/broken").symlink_to("nowhere")
    for name, text in FILES.items():
        Path(name).write_text(text)
    watcher = watch.Watcher([Path("spec.yaml")])
    with Session() as session:
        watcher.add(Build(project.load("spec.yaml"), session))
    return watcher


def save_by_renaming(name):
    Path(".draft").write_text(FILES[name] + "\n")
    Path(".draft").replace(name)


@pytest.mark.parametrize(
    "edit",
    [
        *(lambda name=name: save_by_renaming(name) for name in FILES),
        lambda: Path("model.py").write_text("net = 1"),
        lambda: Path("model.py").unlink(),
        lambda: Path("runs/second").mkdir(),
        lambda: shutil.rmtree("runs"),
    ],
)
def test_an_edit_during_a_build_starts_one_more(watcher, edit):
    edit()
    assert watcher.has_changed()
    watcher.wait()
    assert not watcher.has_changed()


def test_other_files_start_no_build(watcher):
    Path("runs/first/__pycache__").mkdir()
    for name in ("notes.txt", "runs/first/.a.swp"):
        Path(name).touch()
    assert not watcher.has_changed()


def test_the_file_of_an_error_is_followed(watcher):
    Path("vela.ini").touch()
    watcher.add_error(UsageError("no such section", location=Location("vela.ini")))
    Path("vela.ini").write_text("[System_Config.Mine]")
    assert watcher.has_changed()


def test_an_event_ends_the_wait(watcher, monkeypatch):
    monkeypatch.setattr(watch, "_RECHECK_MS", 0)  # which means never
    checked, has_changed = threading.Event(), watcher.has_changed
    monkeypatch.setattr(watcher, "has_changed", lambda: has_changed() or checked.set())
    (waiting := threading.Thread(target=watcher.wait, daemon=True)).start()
    checked.wait()
    for _ in range(300):  # nothing tells when the folders begin to be watched
        save_by_renaming("runs/first/a")
        waiting.join(0.2)
        if not waiting.is_alive():
            break
    assert not waiting.is_alive()
