"""The server loads only the backends that builds use, and each of them once."""

from contextlib import suppress

import psutil
import pytest

from qpipe.cache import observations
from qpipe.host.client import GENERAL, SERVER
from qpipe.pipeline.session import Session
from tests.pipeline.test_session import run, write
from tests.pipeline.trivial import Echo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cache")]

LOADED = """
import sys
def text():
    return " ".join(sys.modules)
"""
IN_A_FORK = """
import importlib
from qpipe.host.children import Child
def text():
    with Child(lambda: importlib.import_module("qpipe.worker.backends.vgf.delegate").__name__) as child:
        child.send()
        return child.receive()
"""


def loaded_backends():
    modules = run(Echo(code=f"{write('loaded.py', LOADED)}:text"))[0].split()
    return {name.split(".")[3] for name in modules if name.startswith(f"{GENERAL}.backends.")} - {"base"}


def vela_programs():
    found = []
    for child in psutil.Process(SERVER._process.pid).children():
        with suppress(psutil.Error):
            found += [word for word in child.cmdline() if "vela.process" in word]
    return len(found)


def test_only_an_ethos_u_build_starts_vela(build):
    SERVER.stop()
    assert build(target="xnnpack").passed
    assert (loaded_backends(), vela_programs()) == ({"xnnpack"}, 0)

    # A job is keyed on what only its fork imports, which neither the job nor the server has loaded.
    with Session() as session:
        folder = session.run(Echo(code=f"{write('fork.py', IN_A_FORK)}:text"), "export").artifact.folder
        assert "worker/backends/vgf/delegate.py" in {x.name for x in observations.load(folder)}

    assert build(target="ethos-u55-128").passed
    assert {"ethos_u", "tosa", "cortex_m"} <= loaded_backends(), "the server has what the jobs had to import"
    assert vela_programs() == 2
