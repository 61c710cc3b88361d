"""Sends jobs to the worker, which is one server that has imported the toolchain and forks for each job."""

import atexit
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from qpipe import targets
from qpipe.cache import code, keys
from qpipe.errors import KILLS, Interruption, QpipeError, StageError, ToolError
from qpipe.host.children import Died, ForkServer
from qpipe.jobs import EARLY, FIXED_VARIABLES, LATE, LOG, REMOTE_VARIABLE, Job, Order

GENERAL = "qpipe.worker"
_POLL_SECONDS = 0.1


def part_of(module: str) -> str | None:
    """Names the part of the worker that a module is loaded with: its backend's package, or else the general part."""
    if module.startswith(f"{GENERAL}.backends."):
        return ".".join(module.split(".")[:4])
    return GENERAL if module.startswith(f"{GENERAL}.") else None


class Server:
    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._imports: object = None
        self._process: ForkServer | None = None
        self.parts: set[str] = set()
        """The server has been told to load these parts of the worker."""
        self._missed: set[str] = set()
        """Jobs had to load these parts themselves, so the server loads them for the next ones."""
        self._idle: dict[int, list[Connection]] = {}
        """Idle supervisors are kept by the driver's process, since a fork of it must not talk to the same ones."""
        atexit.register(self.stop)

    def start(self, *, target: targets.Target | None = None, backends: bool = True) -> None:
        """Returns at once. With `backends`, the server goes on to load the general part and the target's backend."""
        with self._guard:
            # A server has imported what was installed when it started. Its running jobs outlive it.
            if not (self._process and self._process.poll() is None and self._imports == _importable()):
                self._process, self._imports = self._start_anew(), _importable()
            own = target and part_of(target.backend.partition(":")[0])
            for part in (GENERAL, own, *sorted(self._missed)) if backends else ():
                if part and part not in self.parts:
                    self.parts.add(part)
                    self._dismiss_idle()
                    with suppress(OSError):  # the next job finds out why it has died
                        self._process.send(part.encode())

    def _start_anew(self) -> ForkServer:
        self.stop()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        libraries = {name: x for driver in targets.host_drivers() for name, x in driver.library_path().items()}
        return ForkServer(
            f"{GENERAL}.process.server:main",
            _environment() | libraries | _allocator(),
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,  # Ctrl-C is for the driver, which then hangs up on each job
        )

    def stop(self) -> None:
        with self._guard:
            self._dismiss_idle()
            if self._process:
                self._process.kill()
                self._process.wait()
                self._process.control.close()
                self._output.close()
            self._process, self.parts, self._missed = None, set(), set()

    def _dismiss_idle(self) -> None:
        for connection in self._idle.pop(os.getpid(), ()):
            connection.close()

    def run(self, job: Job, folder: Path, cores: int, waiting: Callable[[], None]) -> None:
        """Has the job write into `folder`. If `waiting` raises, the connection closes, which kills the job."""
        self.start(backends=job.needs_backends)
        try:
            with self._supervisor(job) as connection:
                connection.send(Order(job, folder, cores, _environment()))
                while not connection.poll(_POLL_SECONDS):
                    waiting()
                error, missed = connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        with self._guard:
            self._missed |= missed
        if isinstance(error, QpipeError):
            raise error
        if error:
            log = (folder / LOG).read_text(errors="replace") if (folder / LOG).exists() else ""
            hint = "it may have run out of memory" if str(error) == "SIGKILL" else _last_line(log)
            is_killed = isinstance(error, Died) and -error.status in KILLS
            raise (Interruption if is_killed else StageError)(f"the worker died ({error})", hint=hint)

    @contextmanager
    def _supervisor(self, job: Job) -> Iterator[Connection]:
        """Reuses a supervisor that has seen a job through, which spares a fork of the server."""
        with self._guard:
            assert self._process
            idle = self._idle.setdefault(os.getpid(), [])
            while idle and idle[-1].poll():  # it has nothing to say unless it has ended
                idle.pop().close()
            connection = idle.pop() if idle else self._process.connect(LATE if job.needs_backends else EARLY)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        with self._guard:
            if job.needs_backends and idle is self._idle.get(os.getpid()):
                idle.append(connection)
            else:  # it may lack a part that the server has loaded since, or be an earlier server's
                connection.close()

    def _lost(self) -> QpipeError:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")
        if "Traceback" in output:
            return ToolError(f"the toolchain does not load: {_last_line(output)}", hint="run `qpipe doctor`")
        return Interruption("the worker was killed")


def _importable() -> object:
    return code.everything(), keys.surroundings(), keys.search_path()


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != REMOTE_VARIABLE} | FIXED_VARIABLES


def _allocator() -> dict[str, str]:
    """Has glibc keep freed memory, so that it is not paged in anew for each tensor."""
    ours = {"mmap_threshold": 32 << 20, "trim_threshold": 64 << 20}
    tunables = [*(f"glibc.malloc.{name}={value}" for name, value in ours.items()), os.environ.get("GLIBC_TUNABLES")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


def _last_line(text: str) -> str | None:
    return text.strip().rpartition("\n")[2] or None


SERVER = Server()
