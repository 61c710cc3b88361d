"""Imports the toolchain once, and then forks for each job.

Every job starts from the same state, whatever ran before it, and a native crash costs one job. The server forks a
supervisor, which forks one job after another and kills it if the driver hangs up. Beyond the front end, the server
imports only the parts of the worker that the driver asks for. A job that needs none may start before or meanwhile.
"""

import gc
import importlib
import os
import pkgutil
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from qpipe import targets
from qpipe.cache import code, keys, observations
from qpipe.errors import QpipeError
from qpipe.facts import Facts
from qpipe.host import children, disk
from qpipe.host.client import GENERAL, part_of
from qpipe.jobs import EARLY, FACTS, LATE, LOG, Order
from qpipe.worker.process import local, share
from qpipe.worker.process.imports import IMPORTS, own_modules

_SPEED_UPS = "qpipe.worker.toolchain.speed_ups"
_FAILURE = "qpipe.worker.process.failure"
_FRONT_END = "qpipe.worker.steps.export", "qpipe.worker.steps.samples", _FAILURE
_ALLOCATIONS_PER_COLLECTION = 500_000
"""Lowering leaves whole graphs behind as cyclic garbage, but the default of 700 spends seconds looking for it."""
_READERS = ("qpipe.worker.frontend.onnx", "qpipe.worker.frontend.tflite")


def main() -> None:
    listener, wanted = children.Listener(_supervise), deque[str]()

    def accept() -> None:
        if (message := listener.accept()) not in (EARLY, LATE):
            wanted.append(part := message.decode())
            if (hook := f"{part}.programs") in own_modules():
                importlib.import_module(hook).start()

    while not _forks():
        listener.accept()
    _load_torch()
    while listener.peek() not in (None, EARLY, LATE):  # a core is free for the backend's programs until a job runs
        accept()
    _load_front_end()
    while True:
        while wanted:
            for _ in _loading(wanted.popleft()):
                while listener.peek() not in (None, LATE):
                    accept()
        accept()


def run_one_job() -> None:
    def work(order: Order, scratch: Path) -> object:
        if order.job.needs_backends:
            list(_loading(GENERAL))
        return _work(order, scratch)

    _load_torch()
    _load_front_end()
    children.serve(children.parent_socket(), work)
    os._exit(0)


def _forks() -> bool:
    """Tells whether jobs are forks. macOS's system libraries do not survive one, so there each job imports anew."""
    return os.environ.get("QPIPE_START_METHOD", "fork" if sys.platform == "linux" else "spawn") == "fork"


def _load_torch() -> None:
    gc.disable()  # it would take a quarter of the import's time, with nothing to collect
    IMPORTS.install()
    importlib.import_module(_SPEED_UPS).import_torch()


def _load_front_end() -> None:
    importlib.import_module(_SPEED_UPS).import_toolchain()
    for name in _FRONT_END:
        importlib.import_module(name)
    # A backend starts its tools as programs, so no import shows that a job uses them.
    tools = [code.normalized(tool) for family in targets.FAMILIES for tool in family.tools]
    IMPORTS.count_for_every_job(_SPEED_UPS, _FAILURE, *tools)
    local.note_loaded()


def _loading(part: str) -> Iterator[None]:
    """Imports a part of the worker, and pauses wherever it is safe to fork."""
    yield
    if part == GENERAL:
        importlib.import_module(_SPEED_UPS).import_backends()
    for name in own_modules():
        # Bundling is rare and brings in pandas, and the readers of files need extras that may not be installed.
        if part_of(name) == part and not name.endswith(".bundle") and not name.startswith(_READERS):
            yield
            importlib.import_module(name)
    _build_validators(Facts)
    local.note_loaded()


def _build_validators(model: type[Facts]) -> None:
    """Does now what pydantic would do on first use, and so in every job."""
    for kind in model.__subclasses__():
        kind.model_rebuild()
        _build_validators(kind)


def _supervise(driver: Connection) -> None:
    while True:  # until the driver hangs up
        order = driver.recv()
        with children.Child(_work if _forks() else children.command(f"{__name__}:run_one_job")) as job:
            with tempfile.TemporaryDirectory(dir=order.out.parent, ignore_cleanup_errors=True) as scratch:
                job.send(order, Path(scratch))
                is_wanted = job.wait(driver)
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(job.pid, signal.SIGKILL)
                if not is_wanted:
                    return
                try:
                    error, missed = job.receive()
                except Exception as cause:
                    error, missed = cause, set()
                if error and disk.is_full(scratch):  # now, before the job's own files are removed
                    error = _disk_full(order)
            driver.send((error, missed))  # before the job is reaped, since freeing a fork's memory takes a while


def _disk_full(order: Order) -> QpipeError:
    return disk.full(order.out.parent.parent)  # a job's folder lies in its command's, and that in the system's


def _work(order: Order, scratch: Path) -> tuple[QpipeError | None, set[str]]:
    """Runs a job with its output going to its log. Returns its error, and the parts that it had to load itself."""
    from qpipe.worker.process import failure

    os.setpgid(0, 0)
    job, out, share.cores = order.job, order.out, order.cores
    result, preloaded = None, len(sys.modules)
    try:
        log = os.open(out / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for stream in (1, 2):  # by descriptor, since native code writes there too
            os.dup2(log, stream)
        os.environ.clear()
        os.environ.update(order.environment)
        os.chdir(scratch)
        tempfile.tempdir = str(scratch)
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        gc.enable()
        IMPORTS.start_job(scratch / "imports")
        local.folders = keys.code_folders(job)
        local.import_from_source()
        try:
            facts = pkgutil.resolve_name(job.function())(job, out)
        finally:  # `--watch` needs them after a failure too
            observations.save([*IMPORTS.observations(), *local.imported()], out)
        (out / FACTS).write_text(facts.model_dump_json())
    except BaseException as error:  # the user's code and the toolchain may call sys.exit
        result = _disk_full(order) if any(map(disk.is_lack_of_space, failure.chain(error))) else failure.explain(error)
    os.setpgid(0, os.getpgid(os.getppid()))  # only what the job left behind stays in the group, which is then killed
    return result, {part for name in list(sys.modules)[preloaded:] if (part := part_of(name))}
