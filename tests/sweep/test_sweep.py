import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

import qpipe
from qpipe.sweep.results import Trial, pareto_front
from tests.support import QPIPE, ZOO, Steps, slow, wait_for

U55 = "ethos-u55-128"
NPUS = {"target.name": ["ethos-u55-32", U55], "target.optimise": ["performance", "size"]}
CHEAP = {"model": {"source": f"{ZOO}/faults.py:misbehaving", "hermetic": True}, "data": {"calibration": "random"}}


def sweep_spec(base, axes, **keys):
    Path("sweep.yaml").write_text(
        yaml.safe_dump({"qpipe": 1, "base": str(base), "axes": axes, **keys}, sort_keys=False)
    )
    return "sweep.yaml"


@pytest.fixture
def cheap(spec):
    path = spec()
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | CHEAP))
    return path


def essence(trials):
    return [(x.number, x.params, x.status, x.pte and x.pte.sha256, x.metrics, x.pareto) for x in trials]


@pytest.mark.slow
def test_shared_work_is_done_once_and_the_bytes_are_a_cold_builds(spec, own_cache):
    base = spec("faults:two_partitions", U55, partitioner={"keep_on_cpu": [{"op": "softmax"}]})
    result = qpipe.sweep(sweep_spec(base, NPUS), jobs=3, progress=(steps := Steps()))
    counts = {
        name: steps.names.count(name) for name in ("export", "quantize", "lower", "evaluate", "serialize", "confirm")
    }
    assert counts == {"export": 1, "quantize": 1, "lower": 1, "evaluate": 4, "serialize": 4, "confirm": 0}
    assert len({trial.pte.sha256 for trial in result.trials}) == 4
    for trial in result.trials:
        cold = qpipe.build(shutil.copy(trial.spec, "alone.yaml"), cache=False)
        assert (Path(cold.pte.path).read_bytes(), cold.metrics["delegates"]) == (Path(trial.pte.path).read_bytes(), 2)
    steps = Steps()
    assert essence(qpipe.sweep("sweep.yaml", progress=steps).trials) == essence(result.trials)
    assert steps.names == []


def test_no_outcome_stops_the_rest(cheap, cli):
    axes = {"model.args.how": ["fine", "crashes"], "target.isa": ["dsp", "mve"], "checks.budget.pte": ["1M", 1]}
    exclude = [
        {"model.args.how": ["crashes"], "checks.budget.pte": 1},
        {"target.isa": "mve", "checks.budget.pte": 1},
    ]
    cheap.write_text(cheap.read_text().replace("cortex-m55", "cortex-m4"))
    result = cli("sweep", sweep_spec(cheap, axes, exclude=exclude), "--json")
    trials = result.json["trials"]
    assert [x["status"] for x in trials] == ["passed", "infeasible", "invalid", "crashed", "invalid"]
    assert [x["pareto"] for x in trials] == [True] + [False] * 4
    assert (result.status, trials[1]["reason"][:7]) == (0, "budget:")
    assert trials[2]["reason"] == "cortex-m4 has no MVE instructions"

    # The trial that passes is cached by now, so it uses none of its time.
    limited = qpipe.sweep(sweep_spec(cheap, {"model.args.how": ["hangs", "fine"], "target.isa": ["dsp"]}, timeout=0.1))
    assert [x.status for x in limited.trials] == ["timeout", "passed"]
    assert cli("sweep", sweep_spec(cheap, {"checks.budget.pte": [1, 2]})).status == 1
    assert sorted(os.listdir("build/sweep/trials")) == ["0000", "0001"]  # noqa: PTH208


def test_a_shared_step_that_fails_runs_once(cheap):
    axes = {"model.args.how": ["crashes"], "target.isa": ["scalar", "dsp", "mve"]}
    result = qpipe.sweep(sweep_spec(cheap, axes), progress=(steps := Steps()))
    assert steps.names == ["export"]
    assert [(x.status, "SIGABRT" in x.reason) for x in result.trials] == [("crashed", True)] * 3


@pytest.mark.parametrize(
    ("axes", "keys", "message"),
    [
        ({"quantizer.obsrver": ["minmax"]}, {}, 'unknown key "obsrver"'),
        ({"checks.budgit.pte": [1]}, {}, "unknown check"),
        ({"model.args.widht": [1]}, {}, "widht"),
        ({"seed": list(range(101)), "model.args.width": list(range(100))}, {}, "10,100 points"),
        ({"seed": []}, {}, "at least 1 item"),
        ({"seed": [0]}, {"exclude": [{"sed": 0}]}, "not an axis"),
        ({"seed": [0]}, {"objectives": {"cycles": "min"}}, "unknown metric"),
    ],
)
def test_mistakes_are_errors(cheap, axes, keys, message):
    with pytest.raises(qpipe.UsageError, match=message):
        qpipe.sweep(sweep_spec(cheap, axes, **keys))


@pytest.mark.parametrize("kind", ["random", "tpe"])
def test_searches_are_seeded_and_never_repeat_a_point(cheap, kind):
    axes = {
        "checks.budget.pte": list(range(2000, 3000)),
        "checks.budget.ram": list(range(1000, 2000)),
        "target.isa": ["dsp", "neon"],
    }
    first, second = (qpipe.sweep(sweep_spec(cheap, axes, search={"kind": kind, "trials": 9})).trials for _ in range(2))
    assert essence(first) == essence(second)
    assert (len({trial.number for trial in first}), {trial.params["target.isa"] for trial in first}) == (9, {"dsp"})
    assert len(qpipe.sweep(sweep_spec(cheap, {"name": ["a", "b"]}, search=kind)).trials) == 2


def test_pareto_front():
    points = [(0.9, 100), (0.9, 100), (0.8, 50), (0.8, 60), (0.95, None), (None, 70)]
    trials = [
        Trial(number=at, params={}, status="passed", metrics={"top1": a, "npu_cycles": b})
        for at, (a, b) in enumerate(points)
    ]
    trials.append(Trial(number=9, params={}, status="infeasible", metrics={"top1": 1, "npu_cycles": 1}))
    assert pareto_front(trials, {"top1": "max", "npu_cycles": "min"}) == {0, 1, 2, 4}


def test_shards_merge_into_the_whole(cheap, cli):
    path = sweep_spec(cheap, {"target.isa": ["scalar", "dsp", "mve"]})
    for index in (1, 2):
        qpipe.sweep(path, shard=f"{index}/2", out=f"made{index}")
        shutil.move(f"made{index}", f"shard{index}")
    assert "2/2 are missing" in cli("merge", "shard1").err
    assert cli("merge", "shard2", "shard1", "--out", "merged").status == 0
    merged = qpipe.SweepResult.read(Path("merged"))
    assert essence(merged.trials) == essence(qpipe.sweep(path).trials)
    assert all(Path(trial.pte.path).is_file() and "merged" in trial.spec for trial in merged.trials)
    assert cli("sweep", path, "--shard", "0/2").status == 2


@pytest.mark.slow
def test_text_stays_text_and_the_page_sorts(cheap, browser):
    axes = {"name": ["=1+1", "<i>x"], "model.args.width": [4, 200, 30]}
    result = qpipe.sweep(sweep_spec(cheap, axes))
    rows = list(csv.DictReader(Path("build/sweep/results.csv").read_text().splitlines()))
    assert (rows[0]["name"], int(rows[1]["pte_bytes"])) == ("'=1+1", result.trials[1].pte.bytes)
    page = browser("build/sweep/results.html")
    assert (page.locator("#plot circle").count(), page.locator("i").count()) == (6, 0)
    for header, column in (("model.args.width", 4), ("pte_bytes", 7)):
        for descending in (False, True):
            page.click(f"#trials th:has-text('{header}')")
            values = [
                int(text.replace(",", "")) for text in page.locator(f"#trials td:nth-child({column})").all_inner_texts()
            ]
            assert values == sorted(values, reverse=descending)


@pytest.mark.slow
def test_an_interrupted_sweep_resumes(cheap, own_cache):
    command = [
        *QPIPE,
        "sweep",
        sweep_spec(cheap, {"model.args.width": [2, 3], "model.args.how": ["fine", "hangs"]}),
        "--jobs",
        "4",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as sweep:
        assert all(b"passed" in sweep.stderr.readline() for _ in range(2))
        sweep.send_signal(signal.SIGINT)
        sweep.communicate(timeout=30)
    partial = json.loads(Path("build/sweep/results.json").read_text())
    assert (sweep.returncode, partial["status"], len(partial["trials"])) == (130, "interrupted", 2)
    qpipe.sweep(
        sweep_spec(cheap, {"model.args.width": [2, 3, 4], "model.args.how": ["fine"]}), progress=(steps := Steps())
    )
    assert steps.names.count("lower") == 1


@contextmanager
def dask(home, *arguments, **environment):
    """Starts Dask on loopback, with a folder and a cache of its own."""
    Path(home).mkdir()
    command = [
        sys.executable,
        "-m",
        "dask",
        *arguments,
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    environment = os.environ | {"QPIPE_CACHE_DIR": str(Path(home, "cache").absolute())} | environment
    with subprocess.Popen(command, cwd=home, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def cluster():
    distributed = pytest.importorskip("distributed")
    file = Path("scheduler.json").absolute()
    with ExitStack() as stack:
        stack.enter_context(dask("scheduler", "scheduler", "--port", "0", "--scheduler-file", file))
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        address, started = json.loads(file.read_text())["address"], []

        def add_worker(name, **environment):
            started.append(
                stack.enter_context(
                    dask(name, "worker", address, "--name", name, "--nthreads", "1", "--no-nanny", **environment)
                )
            )
            with distributed.Client(address) as client:
                client.wait_for_workers(len(started), timeout=120)
            return started[-1]

        yield address, add_worker


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_results(cluster, digits):
    address, add_worker = cluster
    digits.with_name("wrapper.py").write_text(
        "import json\nfrom model import Digits\nassert json.load(open('config.json'))\n"
    )
    digits.with_name("config.json").write_text("1")
    digits.write_text(
        digits.read_text().replace("model.py", "wrapper.py").replace("labels: label", "labels: label, limit: 16")
    )
    path = sweep_spec(digits, NPUS)
    victim, _ = add_worker("first"), add_worker("second")

    with ThreadPoolExecutor() as threads:
        remote = threads.submit(qpipe.sweep, path, scheduler=address, out="remote")
        wait_for(lambda: remote.done() or any(Path("first/cache").glob("*/entries/*/*/graph.pt2")))
        assert not remote.done(), remote.result()
        victim.kill()
    assert essence(remote.result().trials) == essence(qpipe.sweep(path).trials)
    assert all(trial.status == "passed" and Path(trial.pte.path).is_file() for trial in remote.result().trials)
    assert any(Path("second/cache").glob("*/entries/*/*/program.pte"))


COUNTED = """
import secrets, torch
def note(what): open({runs!r}, "a").write(what)
def net():
    note("m")
    torch.manual_seed(secrets.randbits(32))
    return torch.nn.Linear(4, 2)
def samples():
    note("d")
    return torch.randn(16, 4)
def look(module): note("f")
"""


@pytest.mark.parametrize("workers", [0, slow(1), slow(2)])
def test_the_users_code_runs_once_in_each_sweep(workers, request):
    address = None
    if workers:
        address, add_worker = request.getfixturevalue("cluster")
        for number in range(workers):
            add_worker(f"worker-{number}")
    Path("net.py").write_text(COUNTED.format(runs=str(runs := Path("runs").absolute())))
    model = {"source": "net.py:net", "inputs": [{"shape": [1, 4]}]}
    base = {"qpipe": 1, "model": model, "data": {"calibration": "net.py:samples"}, "target": "xnnpack"}
    fixes = {"fixes": {"enable": ["net.py:look"]}} if workers == 1 else {}
    Path("net.yaml").write_text(yaml.safe_dump(base | fixes))
    programs, counts = [], []
    for names in (["a", "b", "c"], ["a"]):
        runs.write_text("")
        trials = qpipe.sweep(sweep_spec(Path("net.yaml"), {"name": names}), scheduler=address).trials
        programs.append({trial.pte.sha256 for trial in trials})
        counts.append(sorted(runs.read_text()))
    assert (len(programs[0]), programs[0] == programs[1]) == (1, False)
    assert (counts[0], counts[0].count("m"), counts[0].count("d")) == (counts[1], 1, 1)


@pytest.mark.slow
def test_a_worker_with_another_toolchain_is_refused_by_name(cluster, cheap):
    address, add_worker = cluster
    Path("other/ethos_u_vela-4.0.dist-info").mkdir(parents=True)
    Path("other/ethos_u_vela-4.0.dist-info/METADATA").write_text("Name: ethos-u-vela\nVersion: 4.0\n")
    add_worker("outdated", PYTHONPATH=str(Path("other").absolute()))
    with pytest.raises(qpipe.ToolError, match=r"worker outdated .* ethos-u-vela 4\.0 for"):
        qpipe.sweep(sweep_spec(cheap, {"seed": [0]}), scheduler=address)


@pytest.mark.slow
def test_a_shared_step_that_fails_runs_once_on_a_worker(cluster, cheap):
    address, add_worker = cluster
    add_worker("only")
    Path("passes.py").write_text(
        f"def fail(module):\n    open({str(Path('runs').absolute())!r}, 'a').write('x')\n    1 / 0\n"
    )
    axes = {"fixes.enable": ["passes.py:fail"], "target.isa": ["scalar", "dsp", "mve"]}
    trials = qpipe.sweep(sweep_spec(cheap, axes), scheduler=address).trials
    assert [(x.status, "ZeroDivisionError" in x.reason) for x in trials] == [("crashed", True)] * 3
    assert Path("runs").read_text() == "x"
