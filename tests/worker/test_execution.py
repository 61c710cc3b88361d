"""A program's crash is a result, and a kill is not."""

import faulthandler
import os
import signal
from pathlib import Path

import pytest
import torch

from qpipe.errors import Interruption, Killed
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.process import failure
from qpipe.worker.pte.support import Failed
from qpipe.worker.runtime import execution
from qpipe.worker.runtime.program import Program
from tests.support import PTE


def ended_by(number):
    class Dying(Program):
        def load(self):
            faulthandler.disable()
            os.kill(os.getpid(), number)

    program = Dying(PTE / "convnet_m4_1.6.0_ok.pte", None, None, False)
    samples = Series.write(Path("inputs"), [[torch.zeros(1)]] * 40)
    return list(execution.outputs(program, samples, ProgramSignature(inputs=[], outputs=[])))


def test_a_crash_is_the_programs_fault():
    with pytest.raises(Failed, match="crashed"):
        ended_by(signal.SIGSEGV)


def test_a_kill_fails_the_step_and_so_is_never_cached():
    with pytest.raises(Killed) as killed:
        ended_by(signal.SIGKILL)
    error = failure.explain(killed.value)
    assert (type(error), error.message) == (Interruption, "the runtime was killed")
