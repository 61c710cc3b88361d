"""Checks the graph of steps, and what a build does with it."""

import json
from pathlib import Path

import pytest

import qpipe
from qpipe import jobs
from qpipe.host.client import SERVER
from qpipe.outputs import publish
from qpipe.pipeline import graph, project, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from tests.support import Steps

U55, TINY = "ethos-u55-128", "cases:quiet_linear"
START = "export | calibration evaluation"


@pytest.mark.parametrize(
    ("target", "keys", "order"),
    [
        (U55, {}, "baseline calibrate | recover | quantize | measure lower | probe | serialize | evaluate"),
        (U55, {"verify": "off"}, "baseline calibrate | recover | quantize | measure lower | probe | serialize"),
        ("vgf", {}, "baseline calibrate | recover | quantize | measure lower | serialize | evaluate | confirm"),
        ("portable", {}, "baseline quantize | measure lower | serialize | evaluate"),
        (
            "portable",
            {"verify": {"command": ["{pte}", "{output}"]}},
            "baseline quantize | measure lower | serialize | evaluate runner",
        ),
    ],
)
def test_the_order_follows_from_the_parents(spec, target, keys, order):
    waves = graph.waves(steps.JUDGED, project.load(spec(target=target, **keys)).spec)
    assert " | ".join(" ".join(step.name for step in wave) for wave in waves) == f"{START} | {order}"


def test_a_step_runs_again_with_other_parameters_and_its_ancestors_do_not(spec, own_cache):
    def ran(step, *settings):
        with Session(progress=(progress := Steps())) as session:
            Build(project.load(spec(TINY), settings), session).need(step)
        return progress.names

    assert ran(steps.quantize) == ["export", "calibration", "calibrate", "recover", "quantize"]
    assert ran(steps.quantize, "fixes.disable=[requantize-activation]") == ["quantize"]
    assert ran(steps.sensitivity) == ["evaluation", "sensitivity"]
    assert ran(steps.sensitivity, "target=cortex-m4") == []


def test_plan_follows_the_graph(spec, cli):
    qpipe.build(path := spec(TINY, "portable"))
    stages = cli("plan", path, "--json", "--set", "data.calibration.limit=3").json["stages"]
    assert [(x["name"], x["reasons"]) for x in stages] == [
        ("export", []),
        ("quantize", ["data.calibration.limit changed"]),
        ("lower", ["quantize runs"]),
        ("serialize", ["lower runs"]),
        ("verify", ["quantize runs", "serialize runs"]),
    ]


def test_a_fix_runs_once_however_many_steps_work_on_its_graph(build):
    Path("passes.py").write_text("def count(module): open('calls.txt', 'a').write('.')\n")
    assert build(TINY, fixes={"enable": ["passes.py:count"]}, quantizer={"recover": "on"}, verify="off").passed
    assert Path("calls.txt").read_text() == "."


def test_publishing_starts_no_job(spec):
    with Session() as session:
        build = Build(project.load(spec(TINY, outputs=["html", "c-array"])), session)
        verdict = build.run()
        session.run = None
        assert b'id="layers"' in publish.render(build, verdict, Path("out"))[1]["report.html"]


def test_a_crash_in_the_trace_costs_only_the_layers(spec, cli, monkeypatch):
    crashing = jobs.Export(model={"source": "os:abort"}, seed=0)
    monkeypatch.setattr(jobs, "Trace", lambda **_: crashing)
    result = cli("build", spec(TINY, outputs=["html"]))
    assert (result.status, "report.html has no layers" in result.err) == (0, True)
    assert json.loads(Path("build/model/report.json").read_text())["status"] == "passed"
    assert "SIGABRT" in Path("build/model/report.html").read_text()
    assert cli("trace", "model.yaml").status == 4


@pytest.mark.slow
def test_with_one_job_one_step_works_on_one_core_and_the_bytes_are_the_same(digits, own_cache, monkeypatch):
    expected, run, at_work, counts = qpipe.build(digits, cache=False).pte.sha256, SERVER.run, [], set()

    def counted(job, folder, cores, waiting):
        at_work.append(cores)
        counts.add(sum(at_work))
        run(job, folder, cores, waiting)
        at_work.remove(cores)

    monkeypatch.setattr(SERVER, "run", counted)
    assert qpipe.build(digits, jobs=1).pte.sha256 == expected
    assert counts == {1}
