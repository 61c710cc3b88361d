"""Runs Vela's command line in a process that stays for many graphs, since starting it costs more than most graphs."""

import importlib
import os
import signal
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from qpipe.host.children import Child, Died, ForkServer, Listener

LOG = "log.txt"
BAD_FLAGS, SEE_LOG, CRASHED = "bad flags", "see the log", "it crashed"


class Heap:
    """A heap is a fork server that has imported Vela. With glibc, one byte fills what its forks have not written.

    Each filling needs its own server: the forks of one share its addresses and leftovers, and so leak the same bytes.
    """

    def __init__(self, filling: int) -> None:
        self._environment = {"MALLOC_PERTURB_": str(filling), "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        self.server: ForkServer | None = None

    def start(self) -> ForkServer:
        self.server = ForkServer(f"{__name__}:main", os.environ | self._environment)
        return self.server

    def connect(self) -> Connection:
        try:
            return (self.server or self.start()).connect()
        except ConnectionError:  # it was killed while it waited
            return self.start().connect()


HEAPS = Heap(0x55), Heap(0xC3)


class VelaProcess:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._connection: Connection | None = None
        self._is_busy = False
        self._failure: str | None = None

    def start(self, folder: Path, arguments: list[str]) -> None:
        if not self._connection or self._connection.poll():  # it has nothing to say unless it has ended
            self._connection = self._heap.connect()
            self._connection.send(os.getpgrp())
        self._connection.send((folder, arguments))
        self._is_busy = True

    def finish(self) -> str | None:
        """Waits for the last graph, and says why it failed, if it did."""
        if self._is_busy:
            self._is_busy, self._failure = False, self._answer()
        return self._failure

    def _answer(self) -> str | None:
        assert self._connection
        try:
            answer: str | Died | None = self._connection.recv()
        except (EOFError, ConnectionError):
            answer = Died(-signal.SIGKILL)
        if not isinstance(answer, Died):
            return answer
        self._connection = None
        answer.raise_if_killed("Vela")
        return f"{CRASHED} ({answer})" if answer.status < 0 else SEE_LOG


def main() -> None:
    listener = Listener(_supervise)
    importlib.import_module("ethosu.vela.vela")
    while True:
        listener.accept()


def _supervise(job: Connection) -> None:
    """Stands between the job and Vela, since only a parent learns how a process ended."""
    os.setpgid(0, job.recv())  # to be killed with the job
    with Child(_compile) as vela:
        while not vela.wait(job):
            vela.send(*job.recv())
            try:
                job.send(vela.receive())
            except Died as died:
                job.send(died)


def _compile(folder: Path, arguments: list[str]) -> str | None:
    from ethosu.vela import vela

    os.chdir(folder)
    with Path(LOG).open("w") as log:
        for stream in (1, 2):  # by descriptor, since Vela writes from C++
            os.dup2(log.fileno(), stream)
    try:
        return SEE_LOG if vela.main(arguments) else None
    except SystemExit:
        return BAD_FLAGS
    except Exception as error:
        traceback.print_exc()
        return " ".join(str(error).split()) or SEE_LOG
