"""Whatever goes wrong around a build, its output is right or absent."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import qpipe
from qpipe.cache.keys import file_digest
from qpipe.cache.store import Store
from tests.support import QPIPE, ZOO, rerun, wait_for

KILLED_AT = """
import os, pathlib, signal, sys, qpipe
name, calls = sys.argv[2], iter(range(int(sys.argv[3]), -1, -1))
original = getattr(pathlib.Path, name)
def dying(*arguments, **keys):
    if (name != "open" or "wb" in arguments) and not next(calls):
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments, **keys)
setattr(pathlib.Path, name, dying)
qpipe.build(sys.argv[1])
"""


@pytest.mark.slow
def test_corrupt_entries_are_misses(spec, own_cache):
    good = qpipe.build(spec()).pte
    for damage in (lambda data: data[: len(data) // 2], lambda data: bytes([data[0] ^ 1]) + data[1:] if data else b"x"):
        for file in own_cache.rglob("*"):
            if file.is_file():
                file.write_bytes(damage(file.read_bytes()))
        report = qpipe.build(spec())
        assert (len(rerun(report)), report.pte) == (5, good)
    for file in own_cache.rglob("program.pte"):
        file.unlink()
    assert (rerun(report := qpipe.build(spec())), report.pte) == (["lower", "serialize"], good)


@pytest.mark.slow
def test_a_build_killed_while_it_fills_the_cache(spec, own_cache):
    killed = subprocess.run([sys.executable, "-c", KILLED_AT, spec(), "rename", "4"])
    assert killed.returncode == -signal.SIGKILL
    assert not Path("build").exists()
    assert qpipe.build(spec()).pte == qpipe.build(spec(), cache=False).pte


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "count"), [("open", 1), ("replace", 0), ("replace", 1), ("replace", 2), ("replace", 4)]
)
def test_a_build_killed_while_it_writes_its_output(spec, call, count):
    new, old = (qpipe.build(spec(target=target)).pte for target in ("cortex-m4", "cortex-m55"))
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AT, spec(target="cortex-m4"), call, str(count)]).returncode
        == -signal.SIGKILL
    )
    assert file_digest(Path(old.path)) in (old.sha256, new.sha256)
    assert json.loads(Path("build/model/report.json").read_text())["status"] == "passed"
    assert qpipe.build(spec(target="cortex-m4")).pte == new
    assert sorted(os.listdir("build/model")) == [".qpipe-files.json", "build.log", "model.pte", "report.json"]  # noqa: PTH208


@pytest.mark.slow
def test_two_builds_at_once_do_each_step_once(spec, own_cache):
    builds = [
        subprocess.Popen([*QPIPE, "build", spec(), "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        for _ in range(2)
    ]
    (first, first_steps), (second, second_steps) = (build.communicate() for build in builds)
    assert (
        json.loads(first)["pte"]["sha256"]
        == json.loads(second)["pte"]["sha256"]
        == file_digest(Path("build/model/model.pte"))
    )
    steps = (first_steps + second_steps).splitlines()
    assert len(steps) == len(set(steps)) > 5


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.slow
def test_a_full_disk(spec, small_disk, monkeypatch, cli):
    good = qpipe.build(spec(), out=small_disk / "out").pte
    monkeypatch.setenv("QPIPE_CACHE_DIR", str(small_disk / "cache"))
    assert qpipe.build(spec()).pte.sha256 == good.sha256
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    result = cli("build", spec(target="cortex-m4"), "--out", small_disk / "out")
    assert (result.status, "No space left" in result.err) == (2, True)
    assert file_digest(Path(good.path)) == good.sha256
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    assert cli("build", spec(target="cortex-m0"), "--out", "other").status in (3, 4)
    assert not Path("other/model.pte").exists()


@pytest.mark.slow
def test_ctrl_c_stops_the_workers_and_exits_130(spec):
    Path("slow.py").write_text(
        "import pathlib, time\ndef net():\n    pathlib.Path('started').touch()\n    time.sleep(600)\n"
    )
    build = subprocess.Popen(
        [*QPIPE, "build", spec(file="slow.yaml"), "--set", "model.source=slow.py:net"], stderr=subprocess.PIPE
    )
    wait_for(Path("started").exists)
    workers = psutil.Process(build.pid).children(recursive=True)
    build.send_signal(signal.SIGINT)
    assert b"Traceback" not in build.communicate(timeout=30)[1]
    assert (build.returncode, len(workers)) == (130, 3)  # the server, a supervisor and the job
    wait_for(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers), 10)


@pytest.mark.slow
def test_watch_builds_again_when_an_imported_file_changes(spec):
    shutil.copy(ZOO / "cases.py", "cases.py")
    Path("net.py").write_text("import cases\nnet = cases.plain_cnn\n")
    report = Path("build/model/report.json")
    command = [*QPIPE, "build", spec(), "--watch", "--set", "model.source=net.py:net"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as watch:
        try:
            wait_for(report.exists)
            Path("cases.py").write_text(Path("cases.py").read_text().replace("Linear(72, 8)", "Linear(72, 5)"))
            wait_for(lambda: json.loads(report.read_text())["outputs"][0]["shape"] == [1, 5])
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 130


def test_the_cache_is_not_measured_after_every_build(own_cache):
    store = Store(own_cache)
    store.home.mkdir(parents=True)
    store.prune_if_due(0)
    (folder := Path("step")).mkdir()
    (folder / "result").write_text("old")
    os.utime(entry := store.add("key", folder).folder, (0, 0))
    store.prune_if_due(0)
    assert entry.exists()
    for path in store.home.iterdir():
        os.utime(path, (0, 0))
    store.prune_if_due(0)
    assert not entry.exists()
