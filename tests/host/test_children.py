"""A child answers its requests, or says how it ended."""

import os
import signal
import sys
from multiprocessing import Pipe

import pytest

from qpipe.errors import Killed
from qpipe.host.children import Child, Died


def test_results_and_errors_come_in_order():
    with Child(lambda number: 6 // number) as child:
        for number in (2, 0, 3):
            child.send(number)
        assert child.receive() == 3
        with pytest.raises(ZeroDivisionError):
            child.receive()
        assert child.receive() == 2


def death(work):
    with Child(work) as child, pytest.raises(Died) as died:
        child.send()
        child.receive()
    return died.value


def test_only_a_signal_from_outside_is_a_kill():
    exited = death([sys.executable, "-S", "-c", "raise SystemExit(3)"])
    killed = death(lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert (str(exited), str(killed)) == ("exit status 3", "SIGKILL")
    exited.raise_if_killed("it")
    with pytest.raises(Killed, match="it"):
        killed.raise_if_killed("it")


def test_an_idle_child_ends_though_a_later_fork_has_its_socket():
    first = Child(os.getpid)
    with Child(os.getpid), first:
        first.send()
        assert first.receive() == first.pid


def test_an_end_is_seen_though_a_process_that_was_left_behind_has_the_socket():
    ours, theirs = Pipe()

    def work():
        if os.fork() == 0:
            theirs.recv()
        os._exit(5)

    with Child(work) as child:
        child.send()
        assert child.wait(ours)
        with pytest.raises(Died, match="exit status 5"):
            child.receive()
    ours.send("end")
