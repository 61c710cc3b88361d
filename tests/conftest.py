"""Builds run through the API or the CLI in this process, so that all tests share one worker with one import."""

import gc
import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import qpipe
from qpipe.cli import app
from qpipe.jobs import FIXED_VARIABLES
from tests.support import ROOT, zoo_spec


def pytest_addoption(parser):
    parser.addoption("--graphs", metavar="FIRST:END", help="the seeds of test_promise's random graphs")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, which the builds that tests interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # As in the worker. Threads of torch's would spin on the cores that other tests need, and graphs are cyclic garbage.
    os.environ.update({name: value for name, value in FIXED_VARIABLES.items() if name.endswith("_THREADS")})
    os.environ["QPIPE_VERIFY_PASSES"] = "1"
    gc.set_threshold(200_000)
    for name in ("QPIPE_REMOTE_CACHE", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):  # of whoever runs the tests
        os.environ.pop(name, None)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no S3 client may look for credentials on the network


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One for the whole run, xdist's workers included."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QPIPE_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QPIPE_CACHE_DIR", str(tmp_path / ".cache-of-this-test"))
    return tmp_path / ".cache-of-this-test"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def spec():
    """Writes a spec for a model of the zoo, such as `cases:plain_cnn`, and gives its path."""

    def write(model="cases:plain_cnn", target="cortex-m55", file="model.yaml", **keys):
        Path(file).write_text(yaml.safe_dump(zoo_spec(model, target) | keys))
        return Path(file).absolute()

    return write


@pytest.fixture
def build(spec):
    return lambda *arguments, **keys: qpipe.build(spec(*arguments, **keys))


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli():
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        return Result(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def digits(tmp_path):
    return shutil.copytree(ROOT / "recipes" / "digits", tmp_path / "digits") / "digits.yaml"


@pytest.fixture
def browser():
    """Opens a page in Chromium, and fails the test on any console error, dialog or request for another file."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("Chromium is not installed")
    problems = []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

        def open_page(path):
            page.goto(Path(path).absolute().as_uri())
            return page

        yield open_page
    assert not problems
