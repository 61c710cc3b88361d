"""Starts child processes, calls functions in them, and reports how they ended.

`multiprocessing.Process` is not used: it fixes the start method in its child, where the user's code may want to set it.
"""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self

from qpipe.errors import KILLS, Killed

_MESSAGE_BYTES = 64
"""Messages to a fork server have one size, so that several processes can write to its socket at once."""


class Died(Exception):
    """A child ended without replying."""

    def __init__(self, status: int) -> None:
        self.status = status

    def __str__(self) -> str:
        return signal.Signals(-self.status).name if self.status < 0 else f"exit status {self.status}"

    def raise_if_killed(self, name: str) -> None:
        """Keeps a kill from outside from being taken for a crash, which says something about the child's input."""
        if -self.status in KILLS:
            raise Killed(name) from None


class Child:
    """A child calls one function for each request. It is a fork, or a program that answers as `serve` does."""

    def __init__(self, work: Callable[..., object] | list[str]) -> None:
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # the user's code may have set a default timeout
        with theirs:
            if isinstance(work, list):
                as_stdin = os.POSIX_SPAWN_DUP2, theirs.fileno(), 0
                self.pid = os.posix_spawn(work[0], work, os.environ, file_actions=[as_stdin])
            else:
                self.pid = _fork(lambda: serve(theirs, work), closing=self._socket)
        self._replies = self._socket.makefile("rb")
        self._unanswered = 0
        self._status: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._unanswered and self._status is None:
            os.kill(self.pid, signal.SIGKILL)
        with self._socket, self._replies, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)  # closing would not do, since later forks have the socket too
        self._reap()

    def send(self, *arguments: object) -> None:
        self._unanswered += 1
        with suppress(ConnectionError):  # `receive` says why
            self._socket.sendall(pickle.dumps(arguments))

    def receive(self) -> Any:
        """Returns or raises what the oldest unanswered call did, or raises `Died`."""
        try:
            result, error = pickle.load(self._replies) if self._status is None else (None, Died(self._status))
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise Died(self._reap() or 0) from None
        self._unanswered -= 1
        if error:
            raise error
        return result

    def wait(self, other: Connection) -> bool:
        """Waits until the child has replied or ended. Returns False if `other` can be read first."""
        # The socket shows the end at once, unless a process that the child left behind holds it open.
        while not (ready := wait([self._socket, other], 1)):
            if self._reap(os.WNOHANG) is not None:
                return True
        return other not in ready

    def _reap(self, options: int = 0) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status


def serve(parent: socket.socket, function: Callable[..., object]) -> None:
    """Answers each pickled tuple of arguments with a pickled result and error, until the parent hangs up."""
    requests = parent.makefile("rb")
    while requests.peek():
        reply: tuple[object, BaseException | None]
        try:
            reply = function(*pickle.load(requests)), None
        except BaseException as error:
            reply = None, error
        _flush()
        parent.sendall(pickle.dumps(reply))


class ForkServer(subprocess.Popen[bytes]):
    """A fork server is a program that imports something once, and then forks for each connection."""

    def __init__(self, main: str, environment: Mapping[str, str], **options: Any) -> None:
        self.control, theirs = socket.socketpair()
        with theirs:
            super().__init__(command(main), stdin=theirs.fileno(), env=environment, **options)

    def send(self, message: bytes) -> None:
        self.control.sendall(message.ljust(_MESSAGE_BYTES))

    def connect(self, message: bytes = b"fork") -> Connection:
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self.control, [message.ljust(_MESSAGE_BYTES)], [theirs.fileno()])
        return ours


class Listener:
    """A listener is the fork server's own side. Each fork calls `supervise` with its connection."""

    def __init__(self, supervise: Callable[[Connection], object]) -> None:
        self._control, self._supervise = parent_socket(), supervise

    def peek(self) -> bytes | None:
        return self._control.recv(_MESSAGE_BYTES, socket.MSG_PEEK).strip() if wait([self._control], 0) else None

    def accept(self) -> bytes:
        """Waits for a message, and forks if a connection comes with it. Exits once all clients have gone."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps the forks, but would break an import that runs a program
        message, descriptors, *_ = socket.recv_fds(self._control, _MESSAGE_BYTES, 1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not message:
            os._exit(0)
        if descriptors:
            gc.freeze()  # a collection would copy every page
            with Connection(descriptors[0]) as client:
                _fork(lambda: self._in_fork(client), closing=self._control)
        return message.strip()

    def _in_fork(self, client: Connection) -> None:
        # No child may hold the connection open, or the client would not see this process end.
        os.set_inheritable(client.fileno(), False)
        os.register_at_fork(after_in_child=client.close)
        self._supervise(client)


def command(main: str) -> list[str]:
    """Returns the command line of a new interpreter that calls `module:function` of this copy of qpipe."""
    boot = "import pkgutil, sys; sys.path.append(sys.argv[1]); pkgutil.resolve_name(sys.argv[2])()"
    return [sys.executable, "-P", "-c", boot, str(Path(__file__).parents[2]), main]


def parent_socket() -> socket.socket:
    """Takes the socket that a program got as its standard input, and leaves that input empty."""
    parent = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    return parent


def _fork(work: Callable[[], object], closing: socket.socket) -> int:
    _flush()
    if pid := os.fork():
        return pid
    try:
        closing.close()
        work()
        os._exit(0)  # an orderly shutdown of torch takes seconds
    finally:
        os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # the disk is full, or the user's code has closed it
            stream.flush()
