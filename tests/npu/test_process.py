"""Vela's processes are killed from outside, as by a machine that is short of memory."""

import psutil
import pytest

from qpipe.errors import Killed
from qpipe.worker.backends.ethos_u.vela.process import BAD_FLAGS, Heap, VelaProcess


@pytest.fixture
def heap():
    yield (heap := Heap(1))
    heap.server.control.close()
    heap.server.wait()


def answer(process, folder):
    process.start(folder, ["--no-such-flag"])
    return process.finish()


def test_a_kill_is_not_taken_for_a_fault_of_the_graph(heap, tmp_path):
    process = VelaProcess(heap)
    assert answer(process, tmp_path) == BAD_FLAGS
    (supervisor,) = psutil.Process(heap.server.pid).children()
    (vela,) = supervisor.children()
    vela.suspend()
    process.start(tmp_path, ["--no-such-flag"])
    vela.kill()
    with pytest.raises(Killed):
        process.finish()
    assert answer(process, tmp_path) == BAD_FLAGS


def test_the_program_that_forks_is_started_again(heap, tmp_path):
    heap.start()
    heap.server.kill()
    heap.server.wait()
    assert answer(VelaProcess(heap), tmp_path) == BAD_FLAGS
