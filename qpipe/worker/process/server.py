"""Import the toolchain once, then fork for each job.

Every job starts from the same state, whatever ran before it, and a native crash costs one job. The server forks a
supervisor, which forks one job after another and kills it if the driver hangs up. The backends are imported only when
the driver asks for them, and a job that needs none may start before or meanwhile.
"""

import functools
import gc
import importlib
import os
import pickle
import pkgutil
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from qpipe import targets
from qpipe.cache import code, keys, observations
from qpipe.errors import QpipeError
from qpipe.facts import Facts
from qpipe.host import disk
from qpipe.host.client import BACKENDS
from qpipe.jobs import EARLY, FACTS, LOG, Order
from qpipe.worker.process import local, share
from qpipe.worker.process.imports import IMPORTS

_SPEED_UPS = "qpipe.worker.toolchain.speed_ups"
_FRONT_END = "qpipe.worker.steps.export", "qpipe.worker.steps.samples"
_VELA = "qpipe.worker.backends.ethos_u.vela.process"
_ALLOCATIONS_PER_COLLECTION = 500_000
"""Lowering leaves whole graphs behind as cyclic garbage, but the default of 700 spends seconds looking for it."""


def main(arguments: list[str]) -> None:
    gc.disable()  # a quarter of the import's time, with nothing to collect
    mode, descriptor = arguments
    IMPORTS.install()
    if mode == "once":
        _load_front_end()
        with Path(descriptor).open("rb") as request:
            order, scratch, alive = pickle.load(request)
        if order.job.needs_backends:
            _load_backends(meanwhile=lambda: None)
        _work(order, scratch, alive)
    control = socket.socket(fileno=int(descriptor))
    if _forks():
        importlib.import_module(_SPEED_UPS).import_torch()
        if _waiting(control) == BACKENDS:  # now, when the driver has loaded and no job runs yet
            _start_vela()
        _load_front_end()
        _serve(control, until=BACKENDS)
        _start_vela()
        _load_backends(meanwhile=lambda: _fork_for_early_jobs(control))
    _serve(control)


def _serve(control: socket.socket, until: bytes | None = None) -> None:
    """Take jobs until the driver sends that message. The server ends when the driver does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (message := _fork_for_next(control)) != until:
        if not message:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may wait for a process


def _waiting(control: socket.socket) -> bytes | None:
    """The driver's next message, if it has sent one."""
    return control.recv(1, socket.MSG_PEEK) if select.select([control], [], [], 0)[0] else None


def _fork_for_early_jobs(control: socket.socket) -> None:
    while _waiting(control) == EARLY:
        _fork_for_next(control)


def _fork_for_next(control: socket.socket) -> bytes:
    """Gives the driver's message, which is empty once it has gone."""
    message, descriptors, *_ = socket.recv_fds(control, 1, 1)
    gc.freeze()
    for descriptor in descriptors:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                driver = Connection(descriptor)
                while True:  # until the driver hangs up
                    _supervise(driver)
            finally:
                os._exit(0)
        os.close(descriptor)
    return message


def _forks() -> bool:
    """macOS's system libraries do not survive a fork, so there each job imports the toolchain anew."""
    return os.environ.get("QPIPE_START_METHOD", "fork" if sys.platform == "linux" else "spawn") == "fork"


def _load_front_end() -> None:
    importlib.import_module(_SPEED_UPS).import_toolchain()
    for name in _FRONT_END:
        importlib.import_module(name)
    from qpipe.worker.process import failure

    IMPORTS.count_for_every_job(_SPEED_UPS, failure.__name__, *_tools())
    local.note_loaded()


@functools.cache
def _start_vela() -> None:
    for heap in importlib.import_module(_VELA).HEAPS:
        heap.start()


def _load_backends(meanwhile: Callable[[], None]) -> None:
    """`meanwhile` is called whenever it can be."""
    meanwhile()
    importlib.import_module(_SPEED_UPS).import_backends()
    for module in pkgutil.walk_packages(importlib.import_module("qpipe.worker").__path__, "qpipe.worker."):
        meanwhile()
        if not module.name.endswith(".bundle"):  # rare, and it brings in pandas
            importlib.import_module(module.name)
    _build_validators(Facts)
    local.note_loaded()


def _build_validators(model: type[Facts]) -> None:
    """Pydantic does so on first use, which here would be in every job."""
    for kind in model.__subclasses__():
        kind.model_rebuild()
        _build_validators(kind)


def _supervise(driver: Connection) -> None:
    order = driver.recv()
    with tempfile.TemporaryDirectory(dir=order.out.parent, ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        ended, alive = os.pipe()
        if (child := os.fork()) == 0:
            driver.close()
            os.setpgid(0, 0)
            if _forks():
                _work(order, scratch, alive)
            (scratch / "request").write_bytes(pickle.dumps((order, scratch, alive)))
            os.set_inheritable(alive, True)
            os.execv(sys.executable, [*sys.orig_argv[:-2], "once", str(scratch / "request")])
        os.close(alive)
        # The pipe tells of the end at once, unless a process that the job left behind holds it open.
        status = None
        while status is None and not select.select([driver.fileno(), ended], [], [], 1)[0]:
            status = _status(child, os.WNOHANG)
        os.close(ended)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
        if (scratch / "result").exists():
            result = pickle.loads((scratch / "result").read_bytes())
        else:
            result = status = _status(child) if status is None else status
        if result is not None and disk.is_full(scratch):  # now, before the job's own files are removed
            result = disk.full(_temporary_folder(order))
    driver.send(result)
    if status is None:  # only now, since the system takes a while to free a fork's memory
        _status(child)


def _status(child: int, options: int = 0) -> int | None:
    """None if it is still running."""
    ended, status = os.waitpid(child, options)
    return os.waitstatus_to_exitcode(status) if ended else None


def _temporary_folder(order: Order) -> Path:
    """A job's folder lies in its command's, and that in the system's."""
    return order.out.parent.parent


def _tools() -> list[str]:
    """The packages that a backend starts as programs, and so never imports."""
    return [code.normalized(tool) for family in targets.FAMILIES for tool in family.tools]


def _work(order: Order, scratch: Path, alive: int) -> NoReturn:
    """Run a job with its output going to its log, and leave None or an error for the supervisor."""
    from qpipe.worker.process import failure

    job, out, share.cores = order.job, order.out, order.cores
    result: QpipeError | None = None
    try:
        log = os.open(out / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for stream in (1, 2):  # by descriptor, since Vela and the runtime write from C++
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
    except BaseException as error:  # the user's code and Vela may call sys.exit
        lacks_space = any(map(disk.is_lack_of_space, failure.chain(error)))
        result = disk.full(_temporary_folder(order)) if lacks_space else failure.explain(error)
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        (scratch / "partial").write_bytes(pickle.dumps(result))
        (scratch / "partial").rename(scratch / "result")
        os.setpgid(0, os.getpgid(os.getppid()))  # the group that is about to be killed is of what the job left behind
        os.close(alive)
    finally:
        os._exit(0)  # an orderly shutdown of torch takes seconds
