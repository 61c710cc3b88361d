"""Every way in which the user's code reads something, with a trivial job on the real worker."""

import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import save_file

import qpipe
from qpipe.cache import observations
from qpipe.cache.keys import code_folders, content_digest, describe
from qpipe.cache.store import Store
from qpipe.pipeline import project, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session, key_of, look_again
from qpipe.pipeline.watch import Watcher
from tests.pipeline.test_session import run
from tests.pipeline.trivial import Echo
from tests.support import QPIPE, ROOT, rerun, slow

pytestmark = pytest.mark.usefixtures("own_cache")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def reading(expression, imports="os", home="code"):
    write(f"{home}/main.py", f"import {imports}\nfrom pathlib import Path\ndef text(): return str({expression})\n")
    return Echo(code=f"{home}/main.py:text")


def assert_seen(job, change):
    """It hits until the change, and then gives something else."""
    first, _ = run(job)
    assert run(job) == (first, False)
    change()
    assert run(job)[0] != first


def picture(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (1, 1)).save(name)


def tensors(value):
    save_file({"w": np.array([value])}, "code/w.safetensors")


def relink():
    Path("code/latest").unlink()
    Path("code/latest").symlink_to("runs/b")


def newest(key):
    return f"max({key}).name", "os", lambda: os.utime("code/runs/a", (9e9, 9e9))


READS = {
    "ImageFolder": ("len(torchvision.datasets.ImageFolder('p'))", "torchvision", lambda: picture("code/p/a/2.png")),
    "read_file": ("torchvision.io.read_file('runs/a')", "torchvision", lambda: write("code/runs/a", "2")),
    "pkgutil": ("[x.name for x in pkgutil.iter_modules(['runs'])]", "pkgutil", lambda: write("code/runs/c.py", "")),
    "safe_open": (
        "safetensors.safe_open(filename='w.safetensors', framework='np').get_tensor('w')",
        "safetensors",
        lambda: tensors(2),
    ),
    "from_file": ("torch.from_file('runs/a', size=1, dtype=torch.uint8)", "torch", lambda: write("code/runs/a", "2")),
    "opened to append": (
        "(f := open('runs/a', 'a+'), f.seek(0), f.read())[2]",
        "os",
        lambda: write("code/runs/a", "2"),
    ),
    "a module that appears": (
        "importlib.util.find_spec('runs.extra') is None",
        "importlib.util",
        lambda: write("code/runs/extra.py", ""),
    ),
    "a link": ("Path('latest').resolve().read_text()", "os", relink),
    "getmtime": newest("Path('runs').iterdir(), key=os.path.getmtime"),
    "stat": newest("Path('runs').glob('*'), key=lambda x: x.stat().st_mtime"),
    "scandir": newest("os.scandir('runs'), key=lambda x: x.stat().st_mtime"),
}


@pytest.mark.parametrize("way", [slow(way) if READS[way][1] == "torchvision" else way for way in READS])
def test_a_read_by_any_library(way):
    expression, imports, change = READS[way]
    pytest.importorskip(imports)
    write("code/runs/a", "1"), write("code/runs/b", "3"), picture("code/p/a/1.png"), tensors(1)
    os.utime("code/runs/a", (1, 1))
    Path("code/latest").symlink_to("runs/a")
    assert_seen(reading(expression, imports), change)


@pytest.mark.parametrize(
    ("expression", "imports"),
    [
        ("omegaconf.OmegaConf.create({'a': '${oc.env:NET_WIDTH,1}'}).a", "omegaconf"),
        ("[x for x in os.environ if x.startswith('NET_')]", "os"),
    ],
)
def test_a_variable_that_a_library_reads_or_that_appears(expression, imports, monkeypatch):
    assert_seen(reading(expression, imports), lambda: monkeypatch.setenv("NET_WIDTH", "2"))


@pytest.mark.parametrize("file", ["'../gain'", "Path(__file__).resolve().parent.parent / 'gain'"])
def test_code_behind_a_link(file):
    write("disk/me/gain", "1")
    reading(f"open({file}).read()", home="disk/me/code")
    Path("code").symlink_to("disk/me/code")
    assert_seen(Echo(code="code/main.py:text"), lambda: write("disk/me/gain", "2"))


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no shared memory folder")
def test_a_file_in_shared_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write(f"{folder}/gain", "1")
        assert_seen(reading(f"open('{folder}/gain').read()"), lambda: write(f"{folder}/gain", "2"))


def test_an_exported_program_that_the_code_loads():
    import torch

    def save(width):
        torch.export.save(torch.export.export(torch.nn.Linear(1, width), (torch.ones(1),)), "code/net.pt2")

    job = reading("torch.export.load('net.pt2').state_dict['bias'].shape", "torch")
    save(1)
    assert_seen(job, lambda: save(2))


def test_a_search_for_a_proxy_does_not_tie_a_step_to_the_whole_environment(monkeypatch):
    run(job := reading("bool(urllib.request.getproxies())", "urllib.request"))
    monkeypatch.setenv("OLDPWD", "/somewhere/else")
    assert not run(job)[1]


def test_a_copy_that_still_reads_the_original():
    write("code/gain", "1")
    run(reading(f"open('{Path('code/gain').absolute()}').read()"))
    shutil.copytree("code", "copy")
    write("code/gain", "2")
    assert run(Echo(code="copy/main.py:text")) == ("2", True)


LOADER = "torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: open('gain').read())"


@pytest.mark.parametrize(
    ("expression", "imports"),
    [
        (f"next(iter({LOADER}))", "torch"),
        ("subprocess.check_output(['cat', 'gain'], text=True)", "subprocess"),
        ("os.read(ctypes.CDLL(None).open(b'gain', 0), 1).decode()", "os, ctypes"),
        ("sqlite3.connect('db').execute('select * from t').fetchone()[0]", "sqlite3"),
    ],
    ids=["DataLoader workers", "a subprocess", "native code", "a database"],
)
def test_code_whose_reads_cannot_be_seen_runs_once_in_each_command(expression, imports):
    job, children = reading(expression, imports), []
    for gain in "112":
        write("code/gain", gain)
        with closing(sqlite3.connect("code/db")) as database:
            database.executescript(f"drop table if exists t; create table t as select {gain}")
        with Session() as session:
            first, second = (session.run(job, "export") for _ in range(2))
            assert (first.cached, second.cached) == (False, True)
            children.append(run(Echo(parent=first.artifact)))
    assert children == [("1", True), ("1", False), ("2", True)]


@pytest.mark.slow
def test_another_checkout_on_the_search_path(monkeypatch):
    job, path = reading("layers.WIDTH", "layers"), os.environ.get("PYTHONPATH", "")
    for checkout in "12":
        write(f"{checkout}/layers.py", f"WIDTH = {checkout}")
        monkeypatch.setenv("PYTHONPATH", f"{Path(checkout).absolute()}{os.pathsep}{path}")
        assert run(job) == (checkout, True)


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

    subprocess.run([*QPIPE, "build", linear(target="board")], env=environment, check=True, capture_output=True)
    assert planned() == []
    write("site-packages/layers/tuning.json", "{}")
    assert planned() == ["Python or a plugin changed"]


@pytest.mark.slow
def test_a_fix_that_reads_as_it_is_made_and_a_lock_without_the_cache():
    init = "    def __init__(self): open('tuning').read()\n"
    apply = "    def apply(self, module, context): next(context.samples())\n"
    write("mine.py", f"from qpipe.fixes import Fix\nclass Look(Fix):\n    name = 'look'\n{init}{apply}")
    write("tuning", "1")
    qpipe.build(spec := linear(fixes={"enable": ["mine.py:Look"]}), lock=True)
    assert set(json.loads(Path("spec.lock").read_text())["inputs"]) == {"mine.py", "model.py", "tuning", "width"}
    write("tuning", "2")
    assert "quantize" in rerun(qpipe.build(spec))


@pytest.mark.slow
def test_depends_covers_the_code_of_the_data(cli):
    write("data.py", "import torch\nload = lambda: torch.randn(8, 4)\n")
    write("notes", "1")
    qpipe.build(spec := linear(model={"depends": "notes"}, data={"calibration": "data.py:load"}))
    write("notes", "2")
    assert rerun(qpipe.build(spec)) == ["export", "quantize"]


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("len(os.listdir('runs'))", lambda: write("runs/b", "")),
        ("1 + os.path.exists('optional')", lambda: write("optional", "")),
        ("int(open('runs/a').read())", lambda: write("runs/a", "2")),
    ],
    ids=["a listing", "an absent file", "a file that made it fail"],
)
def test_watch_sees_what_the_key_sees(expression, change):
    spec = linear(target="portable")
    write("runs/a", "not a number")
    write("model.py", f"import os, torch\ndef net(): return torch.nn.Linear(4, {expression})\n")
    watcher = Watcher([])
    with Session() as session:
        with suppress(qpipe.StageError):
            (build := Build(project.load(spec), session)).need(steps.export)
        watcher.add(build)
    (waiting := threading.Thread(target=watcher.wait, daemon=True)).start()
    waiting.join(1)
    assert waiting.is_alive()
    change()
    waiting.join(30)
    assert not waiting.is_alive()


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
        "lists": reading("len(list(importlib.metadata.distributions()))", "importlib.metadata", "d"),
    }

    def reasons():
        look_again()
        found = {name: Store(own_cache).changes(key_of(x, describe(x)), code_folders(x)) for name, x in jobs.items()}
        assert {name: run(job)[1] for name, job in jobs.items()} == {name: bool(why) for name, why in found.items()}
        return {name: why for name, why in found.items() if why and name != "lists"}, bool(found["lists"])

    provide(monkeypatch, "my_layers", "WIDTH = 1", module="layers")
    assert all(run(job)[1] for job in jobs.values())
    provide(monkeypatch, "unrelated")
    assert reasons() == ({}, True)
    provide(monkeypatch, "extra")
    provide(monkeypatch, "my_layers", "WIDTH = 22", "2.0", module="layers")
    found, _ = reasons()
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
    assert users("worker/passes/lowerings/pooling.py") == {"calibrate", "recover", "quantize"}
    assert {"serialize", "evaluate"} <= users("npu/operations/convolution.py") & users("tosa_reference_model")
    assert "serialize" in users("ethosu")
    assert "export" not in users("ethosu") | users("npu/interpreter.py") | users("PIL")
    assert {"calibration", "evaluation"} <= users("PIL") & users("soundfile")
    assert not users("report/views/terminal.py") | users("checks/budget.py") | users("rich")
