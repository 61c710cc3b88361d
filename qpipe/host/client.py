"""The driver's side of the worker: one server process that has imported the toolchain, and a fork of it per job."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from qpipe import targets
from qpipe.cache import code, keys
from qpipe.cache.keys import PACKAGE
from qpipe.errors import QpipeError, StageError, ToolError
from qpipe.jobs import EARLY, FIXED_VARIABLES, LATE, LOG, REMOTE_VARIABLE, Job, Order

_BOOT = "import sys; sys.path.append(sys.argv[1]); from qpipe.worker.process.server import main; main(sys.argv[2:])"
_POLL_SECONDS = 0.1
BACKENDS = b"b"
"""What tells the server to import them."""


class Server:
    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._imports: object = None
        self.has_backends = False
        """Whether the server has been told to import them."""
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: dict[int, list[Connection]] = {}
        """By the driver's process, since a fork of it must not talk on the same ones."""
        atexit.register(self.stop)

    def start(self, *, target: targets.Target | None = None, backends: bool = True) -> None:
        """Returns at once; the import goes on in the background."""
        with self._guard:
            # A server has imported what was installed when it started. Its running jobs outlive it.
            if not (self._process and self._process.poll() is None and self._imports == _importable()):
                self._start_anew()
            if backends and not self.has_backends:
                self.has_backends = True
                with suppress(OSError):  # the next job finds out why it has died
                    self._control.send(BACKENDS)

    def _start_anew(self) -> None:
        self.stop()
        self._control, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(PACKAGE.parent), "serve", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=_environment()
                | {name: x for driver in targets.host_drivers() for name, x in driver.library_path().items()}
                | _allocator(),
                start_new_session=True,  # Ctrl-C is for the driver, which then hangs up on each job
            )
        self._imports = _importable()

    def stop(self) -> None:
        with self._guard:
            for connection in self._idle.pop(os.getpid(), ()):
                connection.close()
            if self._process:
                self._process.kill()
                self._process.wait()
                self._control.close()
                self._output.close()
                self._process, self.has_backends = None, False

    def run(self, job: Job, folder: Path, cores: int, waiting: Callable[[], None]) -> None:
        """Have the job write into `folder`. If `waiting` raises, the connection closes, which kills the job."""
        self.start(backends=job.needs_backends)
        try:
            with self._supervisor(job) as connection:
                connection.send(Order(job, folder, cores, _environment()))
                while not connection.poll(_POLL_SECONDS):
                    waiting()
                result = connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(result, QpipeError):
            raise result
        if result is not None:
            cause = signal.Signals(-result).name if result < 0 else f"exit status {result}"
            log = (folder / LOG).read_text(errors="replace") if (folder / LOG).exists() else ""
            hint = "it may have run out of memory" if cause == "SIGKILL" else _last_line(log)
            raise StageError(f"the worker died ({cause})", hint=hint)

    @contextmanager
    def _supervisor(self, job: Job) -> Iterator[Connection]:
        """One that has seen a job through takes the next, which spares a fork of the server."""
        with self._guard:
            idle = self._idle.setdefault(os.getpid(), [])
            while idle and idle[-1].poll():  # it has nothing to say unless it has ended
                idle.pop().close()
            connection = idle.pop() if idle else self._new_supervisor(job)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        with self._guard:
            if job.needs_backends and idle is self._idle.get(os.getpid()):
                idle.append(connection)
            else:  # it may lack the backends, or be an earlier server's
                connection.close()

    def _new_supervisor(self, job: Job) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [LATE if job.needs_backends else EARLY], [theirs.fileno()])
            return Connection(ours.detach())

    def _lost(self) -> QpipeError:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")
        if "Traceback" in output:
            return ToolError(f"the toolchain does not load: {_last_line(output)}", hint="run `qpipe doctor`")
        return StageError("the worker was killed")


def _importable() -> object:
    return code.everything(), keys.surroundings(), keys.search_path()


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != REMOTE_VARIABLE} | FIXED_VARIABLES


def _allocator() -> dict[str, str]:
    """Memory that glibc keeps is not paged in anew for each tensor."""
    ours = {"mmap_threshold": 32 << 20, "trim_threshold": 64 << 20}
    tunables = [*(f"glibc.malloc.{name}={value}" for name, value in ours.items()), os.environ.get("GLIBC_TUNABLES")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


def _last_line(text: str) -> str | None:
    return text.strip().rpartition("\n")[2] or None


SERVER = Server()
