"""Vela's command line, in a process that stays for more than one graph: starting it costs more than most graphs do."""

import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

LOG = "log.txt"
BAD_FLAGS, SEE_LOG, CRASHED = "bad flags", "see the log", "it crashed"


class Heap:
    """A program that imports Vela and forks for any job. With glibc, one byte fills what its forks have not written.

    One would not do for two fillings. Its forks share its addresses and leftovers, and so leak the same bytes.
    """

    def __init__(self, filling: int) -> None:
        self._environment = {"MALLOC_PERTURB_": str(filling), "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        self._control: socket.socket | None = None

    def start(self) -> socket.socket:
        self._control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", __file__]
            self._parent = subprocess.Popen(command, stdin=theirs.fileno(), env=os.environ | self._environment)
        return self._control

    def fork(self) -> Connection:
        """A new process. It joins this one's group, and so is killed with it."""
        ours, theirs = socket.socketpair()
        request = [os.getpgrp().to_bytes(_GROUP_BYTES)], [theirs.fileno()]
        with theirs:
            try:
                socket.send_fds(self._control or self.start(), *request)
            except ConnectionError:  # it was killed while it waited
                socket.send_fds(self.start(), *request)
        return Connection(ours.detach())


_GROUP_BYTES = 4
HEAPS = Heap(0x55), Heap(0xC3)


class VelaProcess:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._connection: Connection | None = None
        self._is_busy = False
        self._failure: str | None = None

    def start(self, folder: Path, arguments: list[str]) -> None:
        if not self._connection or self._connection.poll():  # it has nothing to say unless it has ended
            self._connection = self._heap.fork()
        self._connection.send((folder, arguments))
        self._is_busy = True

    def finish(self) -> str | None:
        """Wait for the last graph, and say why it failed, if it did."""
        if self._is_busy:
            self._is_busy, self._failure = False, self._answer()
        return self._failure

    def _answer(self) -> str | None:
        from qpipe.errors import KILLS, Killed  # not at the top, since Vela's process runs this file by itself

        assert self._connection
        try:
            answer: str | int | None = self._connection.recv()
        except (EOFError, ConnectionError):
            answer = -signal.SIGKILL
        if not isinstance(answer, int):
            return answer
        self._connection = None
        if -answer in KILLS:
            raise Killed("Vela")
        return f"{CRASHED} ({signal.Signals(-answer).name})" if answer < 0 else SEE_LOG


def _fork_on_request() -> None:
    importlib.import_module("ethosu.vela.vela")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    while (request := socket.recv_fds(control, _GROUP_BYTES, 1))[1]:
        group, (descriptor,), *_ = request
        if os.fork() == 0:
            try:
                os.setpgid(0, int.from_bytes(group))
                _watch(Connection(descriptor))
            finally:
                os._exit(0)
        os.close(descriptor)


def _watch(job: Connection) -> None:
    """Only a parent learns how a process ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (child := os.fork()) == 0:
        _serve(job)
    else:
        job.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _serve(job: Connection) -> None:
    """Until the job hangs up."""
    from ethosu.vela import vela

    while True:
        folder, arguments = job.recv()
        os.chdir(folder)
        with Path(LOG).open("w") as log:
            for stream in (1, 2):  # by descriptor, since Vela writes from C++
                os.dup2(log.fileno(), stream)
        try:
            failure = SEE_LOG if vela.main(arguments) else None
        except SystemExit:
            failure = BAD_FLAGS
        except Exception as error:
            traceback.print_exc()
            failure = " ".join(str(error).split()) or SEE_LOG
        sys.stdout.flush()
        sys.stderr.flush()
        job.send(failure)


if __name__ == "__main__":
    _fork_on_request()
