"""User code runs in every command, unless the spec says that it is hermetic. Most of the jobs here are trivial."""

import json
import os
import py_compile
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml

import qpipe
from qpipe.cache import observations
from qpipe.cache.keys import content_digest
from qpipe.cache.store import Store
from qpipe.host.client import SERVER
from qpipe.pipeline import project, reruns, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.graph import Request
from qpipe.pipeline.session import Session, look_again
from qpipe.pipeline.watch import Watcher
from tests.pipeline.test_session import run
from tests.pipeline.trivial import Answer, Echo
from tests.support import QPIPE, ROOT, Steps, rerun

pytestmark = pytest.mark.usefixtures("own_cache")


def write(name, text):
    """Keeping the file's time, so that only its content can tell."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1e9, 1e9))


def reading(expression, imports="os", home="code"):
    write(f"{home}/main.py", f"import {imports}\nfrom pathlib import Path\ndef text(): return str({expression})\n")
    return Echo(code=f"{home}/main.py:text")


def hermetically(job, **files):
    return run(job, {name: Path(file).absolute() for name, file in files.items()})


def assert_seen(job, change, **files):
    """Hermetic code hits until the change, and then gives something else."""
    first, _ = hermetically(job, **files)
    assert hermetically(job, **files) == (first, False)
    change()
    assert hermetically(job, **files)[0] != first


@pytest.mark.parametrize(
    ("expression", "imports"),
    [
        ("open('gain').read()", "os"),
        ("subprocess.check_output(['cat', 'gain'], text=True)", "subprocess"),
        ("os.read(ctypes.CDLL(None).open(b'gain', 0), 1).decode()", "os, ctypes"),
    ],
    ids=["Python", "a subprocess", "native code"],
)
def test_code_runs_once_in_each_command_and_later_steps_follow_what_it_gave(expression, imports, own_cache):
    job, children, sizes = reading(expression, imports), [], []
    for gain in "112":
        write("code/gain", gain)
        with Session() as session:
            first, second = (session.run(job, "export") for _ in range(2))
            assert (first.cached, second.cached) == (False, True)
            children.append(run(Echo(parent=first.artifact)))
        sizes.append(len(Store(own_cache).usage()))
    assert (children, sizes) == ([("1", True), ("1", False), ("2", True)], [2, 2, 4])


@pytest.mark.parametrize(("expression", "imports"), [("time.monotonic_ns()", "time"), ("uuid.uuid4()", "uuid")])
def test_what_no_file_decides_is_the_same_within_a_command_and_new_in_the_next(expression, imports):
    def command():
        with Session() as session:
            return {session.run(job, "export").artifact.facts(Answer).text for _ in range(2)}

    job = reading(expression, imports)
    first, second = command(), command()
    assert (len(first), len(first | second)) == (1, 2)


def test_copies_of_one_file_each_run_in_their_own_folder():
    with Session() as session:
        results = [session.run(reading("Path.cwd().name", home=home), "export") for home in ("wide", "deep")]
        assert [x.artifact.facts(Answer).text for x in results] == ["wide", "deep"]


def test_the_log_is_of_the_latest_run():
    job = reading("print(open('note').read())")
    for note in ("first", "second"):
        write("code/note", note)
        with Session() as session:
            assert note in (session.run(job, "export").artifact.folder / "log.txt").read_text()


def test_an_entry_serves_only_a_build_that_said_hermetic_as_it_was_made():
    job = reading("open('gain').read()")
    answers = []
    for gain, declared in (("1", None), ("2", {}), ("3", {}), ("4", None)):
        write("code/gain", gain)
        answers.append(run(job, declared)[0])
    assert answers == ["1", "2", "2", "4"]


def test_a_hermetic_spec_does_not_pass_its_entry_to_another_in_the_same_command():
    write("code/gain", "1")
    hermetically(job := reading("open('gain').read()"))
    write("code/gain", "2")
    with Session() as session:
        results = [session.run(job, "export", declared=declared) for declared in ({}, None)]
        assert [x.artifact.facts(Answer).text for x in results] == ["1", "2"]


def test_hermetic_code_follows_the_declared_files():
    write("code/runs/a", "1")
    assert_seen(reading("os.listdir('runs')"), lambda: write("code/runs/b", ""), depends="code/runs")


@pytest.mark.parametrize("declared", [None, {}])
@pytest.mark.parametrize("home", ["code", pytest.param("shared-packages", marks=pytest.mark.slow)])
def test_an_edited_module_is_seen_though_python_would_trust_its_bytecode(home, declared, monkeypatch):
    if home != "code":
        monkeypatch.setenv("PYTHONPATH", f"{Path(home).absolute()}{os.pathsep}{ROOT}")
    write(f"{home}/layers.py", "WIDTH = 1")
    py_compile.compile(f"{home}/layers.py")
    assert run(job := reading("layers.WIDTH", "layers"), declared)[0] == "1"
    write(f"{home}/layers.py", "WIDTH = 2")
    assert run(job, declared)[0] == "2"


def test_a_copy_of_hermetic_code_hits_until_its_own_modules_change():
    write("code/layers.py", "WIDTH = 1")
    hermetically(reading("layers.WIDTH", "layers"))
    shutil.copytree("code", "copy")
    assert hermetically(job := Echo(code="copy/main.py:text")) == ("1", False)
    write("copy/layers.py", "WIDTH = 2")
    assert hermetically(job) == ("2", True)


@pytest.mark.slow
def test_a_named_module_in_another_checkout_on_the_search_path(monkeypatch):
    for checkout in "12":
        write(f"{checkout}/layers.py", f"def text(): return '{checkout}'")
        monkeypatch.setenv("PYTHONPATH", f"{Path(checkout).absolute()}{os.pathsep}{ROOT}")
        assert hermetically(Echo(code="layers:text")) == (checkout, True)


@pytest.mark.parametrize(
    ("model", "runs"),
    [
        ({"source": "net.pt2"}, False),
        ({"source": "torchvision:resnet18"}, False),
        ({"source": "timm:resnet18", "weights": "net.pt2"}, False),
        ({"source": "timm:resnet18", "args": {"pretrained": False}}, False),
        ({"source": "timm:resnet18"}, True),
        ({"source": "timm:local-dir:net", "args": {"pretrained": False}}, True),
        ({"source": "timm:resnet18", "args": {"pretrained": False, "checkpoint_path": "net.pt2"}}, True),
        ({"source": "timm:resnet18", "hermetic": True}, False),
        ({"source": "torch.nn:Linear"}, True),
        ({"source": "model.py:net"}, True),
    ],
    ids=str,
)
def test_which_sources_run_in_every_command(model, runs):
    write("net.pt2", "")
    spec = project.load(linear(model=model)).spec
    assert reruns.keyed(steps.export.job(Request(spec, None, None), {}), reruns.declared(spec)).always_runs == runs


def test_an_unchanged_build_runs_only_the_users_code_and_adds_nothing_to_the_cache(own_cache, cli):
    write("data.py", "import torch\nload = lambda: torch.randn(8, 4)\n")
    spec = linear(data={"calibration": "data.py:load"})

    def built():
        with Session(progress=(ran := Steps())) as session:
            assert Build(project.load(spec), session).run().passed
        return ran.names, Store(own_cache).usage()

    _, entries = built()
    assert built() == (["export", "calibration"], entries)
    planned = {x["name"]: x["reasons"] for x in cli("plan", spec, "--json").json["stages"] if not x["cached"]}
    assert planned == {
        "export": ["model.py:net runs in every command"],
        "quantize": ["data.py:load runs in every command"],
    }
    write("width", "5")
    assert qpipe.build(spec).outputs[0].shape == [1, 5]


@pytest.mark.slow
def test_an_unchanged_build_leaves_the_backends_alone():
    qpipe.build(spec := linear(target="ethos-u55-128"))
    SERVER.stop()
    assert rerun(qpipe.build(spec)) == ["export"]
    assert not SERVER.parts
    assert qpipe.build(spec, set=["target=ethos-u55-64"]).passed


@pytest.mark.slow
def test_a_metric_and_a_fix_run_in_every_command_and_what_they_leave_alone_is_cached(own_cache):
    score = "def score(outputs, labels): return float(open('bonus').read())\n"
    write("hooks.py", f"{score}def look(module): open('looked', 'a').write('x')\n")
    keys = {"verify": {"metric": "hooks.py:score"}, "fixes": {"enable": ["hooks.py:look"]}, "target": "ethos-u55-128"}
    spec, seen = linear(checks={"float-model": "off"}, **keys), []
    for bonus in "112":
        write("bonus", bonus), write("looked", "")
        metrics = qpipe.build(spec).metrics
        seen.append((metrics["score"], len(Store(own_cache).usage())))
        assert Path("looked").read_text()
    assert (seen[0] == seen[1], seen[2][0]) == (True, 2)


def install(text, entry_points=""):
    """As an installer leaves a package."""
    write("site-packages/layers/__init__.py", text)
    write("site-packages/layers-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: layers\nVersion: 1.0\n")
    write("site-packages/layers-1.0.dist-info/entry_points.txt", entry_points)
    write("site-packages/layers-1.0.dist-info/RECORD", f"layers/__init__.py,sha256={hash(text)},1\n")
    return f"{Path('site-packages').absolute()}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"


@pytest.mark.slow
def test_a_package_that_is_installed_again_at_its_version(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install("WIDTH = 1"))
    assert_seen(reading("layers.WIDTH", "layers"), lambda: install("WIDTH = 22"))


def linear(**keys):
    write("model.py", "import torch\ndef net(): return torch.nn.Linear(4, int(open('width').read()))\n")
    write("width", "3")
    model = {"source": "model.py:net", "inputs": [{"shape": [1, 4]}]} | keys.pop("model", {})
    spec = {"qpipe": 1, "model": model, "data": {"calibration": "random"}, "target": "xnnpack"}
    write("spec.yaml", yaml.safe_dump(spec | keys))
    return "spec.yaml"


@pytest.mark.slow
def test_a_plugin_that_is_edited_in_place():
    board = "from qpipe.targets import Target\nBOARD = Target.like('xnnpack', 'board')\n"
    environment = os.environ | {"PYTHONPATH": install(board, "[qpipe.targets]\nboard = layers:BOARD\n")}

    def planned():
        result = subprocess.run([*QPIPE, "plan", "spec.yaml", "--json"], env=environment, capture_output=True)
        return json.loads(result.stdout)["stages"][0]["reasons"]

    spec = linear(target="board", model={"hermetic": True})
    subprocess.run([*QPIPE, "build", spec], env=environment, check=True, capture_output=True)
    assert planned() == []
    write("site-packages/layers/tuning.json", "{}")
    assert planned() == ["Python, a plugin or QPIPE_SPEED_UPS changed"]


@pytest.mark.slow
def test_hermetic_code_may_read_any_file_that_the_spec_names(cli):
    write("data.py", "import numpy\nload = lambda: numpy.load('held_out.npy') * int(open('width').read())\n")
    np.save("held_out.npy", np.eye(4, dtype="f4"))
    data = {"calibration": "data.py:load", "evaluation": "held_out.npy"}
    first = qpipe.build(spec := linear(model={"hermetic": True, "depends": "width"}, data=data))
    assert rerun(qpipe.build(spec)) == []
    np.save("held_out.npy", 9 * np.eye(4, dtype="f4"))
    assert cli("plan", spec, "--json").json["stages"][0]["reasons"] == ["data.evaluation.path changed"]
    assert qpipe.build(spec).pte.sha256 != first.pte.sha256
    write("width", "2")
    assert qpipe.build(spec).outputs[0].shape == [1, 2]


@pytest.mark.parametrize(
    ("helper", "change"),
    [
        ("WIDTH = 1", lambda: write("layers.py", "WIDTH = 2")),
        ("WIDTH = (", lambda: write("layers.py", "WIDTH = 2")),
        ("WIDTH = 1", lambda: write("runs/b", "")),
    ],
    ids=["an imported module", "one that does not compile", "depends"],
)
def test_watch_follows(helper, change):
    write("runs/a", ""), write("layers.py", helper)
    spec = linear(target="portable", model={"depends": "runs"})
    write("model.py", "import layers, torch\ndef net(): return torch.nn.Linear(4, layers.WIDTH)\n")
    watcher = Watcher([])
    with Session() as session:
        with suppress(qpipe.StageError):
            (build := Build(project.load(spec), session)).need(steps.export)
        watcher.add(build)
    assert not watcher.has_changed()
    change()
    assert watcher.has_changed()


def test_loops_and_pipes_in_a_folder_are_passed_over(cli):
    Path("samples/more").mkdir(parents=True)
    np.save("samples/a.npy", np.eye(4))
    spec, clean = linear(data={"calibration": "samples"}), content_digest(Path("samples"))
    for name in ("samples/up", "samples/more/up"):
        Path(name).symlink_to("..")
    os.mkfifo("samples/pipe.npy")
    assert (cli("plan", spec).status, content_digest(Path("samples"))) == (0, clean)
    with pytest.raises(qpipe.UsageError, match="neither a file nor a folder"):
        content_digest(Path("samples/pipe.npy"))


def test_a_linked_folder_counts_as_what_it_holds():
    write("copied/cats/a.txt", "purr")
    write("elsewhere/a.txt", "purr")
    Path("linked").mkdir()
    Path("linked/cats").symlink_to("../elsewhere")
    assert content_digest(Path("linked")) == content_digest(Path("copied"))
    write("elsewhere/a.txt", "hiss")
    assert content_digest(Path("linked")) != content_digest(Path("copied"))


def provide(monkeypatch, name, text="", version="1.0", module=None):
    """As an installer leaves a package, in a folder that is on the search path from the start."""
    for old in Path("site-packages").glob(f"{name}-*"):
        shutil.rmtree(old)
    write(f"site-packages/{module or name}.py", text)
    write(
        f"site-packages/{name}-{version}.dist-info/METADATA",
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
    )
    write(f"site-packages/{name}-{version}.dist-info/RECORD", f"{module or name}.py,sha256={hash(text)},1\n")
    monkeypatch.setenv("PYTHONPATH", f"{Path('site-packages').absolute()}{os.pathsep}{ROOT}")


@pytest.mark.slow
def test_only_a_package_that_a_step_uses_or_asks_for_runs_it_again(monkeypatch, own_cache):
    jobs = {
        "imports": reading("layers.WIDTH", "layers", "a"),
        "asks": reading("bool(importlib.util.find_spec('extra'))", "importlib.util", "b"),
        "version": reading("importlib.metadata.version('my-layers')", "importlib.metadata", "c"),
    }

    def reasons():
        look_again()
        keyed = {name: reruns.keyed(job, {}) for name, job in jobs.items()}
        found = {name: Store(own_cache).changes(x.key, x.folders) for name, x in keyed.items()}
        assert {name: hermetically(job)[1] for name, job in jobs.items()} == {x: bool(why) for x, why in found.items()}
        return {name: why for name, why in found.items() if why}

    provide(monkeypatch, "my_layers", "WIDTH = 1", module="layers")
    assert all(hermetically(job)[1] for job in jobs.values())
    provide(monkeypatch, "unrelated")
    assert reasons() == {}
    provide(monkeypatch, "extra")
    provide(monkeypatch, "my_layers", "WIDTH = 22", "2.0", module="layers")
    found = reasons()
    assert "the package extra was installed" in found["asks"]
    assert found["imports"] == found["version"] == ["the package my_layers changed"]


@pytest.mark.slow
def test_a_step_is_tied_to_the_code_that_it_runs(spec):
    with Session() as session:
        (build := Build(project.load(spec(target="ethos-u55-128")), session)).run()
        used = {step.name: {x.name for x in observations.load(build.folder(step))} for step in build.results}

    def users(name):
        return {step for step, names in used.items() if name in names}

    assert users("torch") == users("worker/toolchain/speed_ups.py") == users("jobs.py") == set(used)
    assert users("worker/passes/lowerings/pooling.py") == {"calibrate", "quantize"}
    interpreter = "worker/backends/ethos_u/interpreter"
    assert {"serialize", "evaluate"} <= users(f"{interpreter}/operations/convolution.py") & users(
        "tosa_reference_model"
    )
    assert "serialize" in users("ethosu")
    assert "export" not in users("ethosu") | users(f"{interpreter}/interpreter.py") | users("PIL")
    assert {"calibration", "evaluation"} <= users("PIL") & users("soundfile")
    assert not users("report/views/terminal.py") | users("checks/budget.py") | users("rich")
