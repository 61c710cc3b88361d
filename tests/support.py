"""Helpers that are not fixtures."""

import csv
import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest

from qpipe.fixes.catalog import catalog
from qpipe.outputs.finished import infer
from qpipe.pipeline.session import Progress, Session

ROOT = Path(__file__).parent.parent
ZOO = ROOT / "tests" / "zoo"
PTE = ROOT / "tests" / "pte"
IMPROVEMENTS = {name for name, fix in catalog().items() if fix.kind in ("refinement", "optimization")}
QPIPE = [sys.executable, "-m", "qpipe"]


class Steps(Progress):
    """The names of the steps that ran."""

    def __init__(self):
        self.names = []

    def step(self, name, stage):
        self.names.append(name)


def slow(*values):
    """Parameters that plain `make test` has no time for."""
    return pytest.param(*values, marks=pytest.mark.slow)


def zoo_spec(model, target, **arguments):
    module, _, name = model.partition(":")

    def data(count, seed):
        return {"source": f"{ZOO}/samples.py:like", "args": {"model": model, "count": count, "seed": seed, **arguments}}

    return {
        "qpipe": 1,
        "name": "model",
        "model": {"source": f"{ZOO}/{module}.py:{name}", "args": arguments.get("args", {}), "hermetic": True},
        "data": {"calibration": data(48, 1), "evaluation": data(12, 2)},
        "target": target,
    }


def zoo(name):
    """A module of the zoo, in this process."""
    if str(ZOO) not in sys.path:
        sys.path.append(str(ZOO))
    return importlib.import_module(name)


def install(what, folder):
    """Only the package itself, since the toolchain is this environment's. Gives the variables that find it."""
    uv = shutil.which("uv", path=sysconfig.get_path("scripts")) or pytest.skip("uv is not installed")
    subprocess.run(
        [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", folder, what], check=True
    )
    return os.environ | {"PYTHONPATH": str(Path(folder).absolute())}


def table(path):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))


def fired(result, severity=None):
    return {finding.check for finding in result.findings if severity in (None, finding.severity)}


def finding(result, check):
    return next(finding for finding in result.findings if finding.check == check)


def status(result, check):
    return next(outcome.status for outcome in result.checks if outcome.name == check)


def applied(report):
    return {fix.name for fix in report.fixes}


def needed(report):
    """The fixes without which the program would be wrong, or fall back."""
    return applied(report) - IMPROVEMENTS


def rerun(report):
    return [stage.name for stage in report.stages if not stage.cached]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run(report, inputs):
    """The shipped file's outputs, as `qpipe run` gives them."""
    np.savez("inputs.npz", *inputs)
    with Session() as session:
        return list(
            infer(
                Path(report.pte.path if report.pte else report.folder), Path("inputs.npz"), None, False, session
            ).outputs.values()
        )


def decibels(expected, actual):
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    return 10 * np.log10(np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-30))


def sqnr_on_new_inputs(report, model, **arguments):
    """The worst output of the shipped file against the module itself, by none of qpipe's own measurements."""
    import torch
    from torch.utils._pytree import tree_leaves

    samples = list(zoo("samples").like(model, 16, seed=3, **arguments))
    module, _ = getattr(zoo(model.partition(":")[0]), model.partition(":")[2])(**arguments.get("args", {}))
    with torch.no_grad():
        expected = [[x.clone() for x in tree_leaves(module(*(x.clone() for x in sample)))] for sample in samples]
    actual = run(report, [np.stack(column) for column in zip(*samples, strict=True)])
    pairs = zip((np.stack(column) for column in zip(*expected, strict=True)), actual, strict=True)
    return min(decibels(*pair) for pair in pairs)
