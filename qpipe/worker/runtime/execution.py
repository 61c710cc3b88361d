"""Runs a program on many samples in forks, since it may crash, and since most programs can share out the work."""

import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts
from qpipe.facts.signature import ProgramSignature
from qpipe.host.children import Child, Died
from qpipe.jobs import DELEGATES, HOST_LIBRARY, PROGRAM, Execution
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir.caller import Caller
from qpipe.worker.process import failure, share
from qpipe.worker.process.console import captured
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import harness
from qpipe.worker.runtime.c_program import CProgram, signature_of
from qpipe.worker.runtime.executable import Executable
from qpipe.worker.runtime.program import Program

T = TypeVar("T")
_CHUNK = 8
_CHUNKS_AHEAD = 16
"""Each fork is sent only so many at a time, or both sides could block on a full socket."""


def program_of(job: Execution) -> Executable:
    folder, facts = job.program.folder, job.program.facts(ProgramFacts)
    if facts.firmware:
        has_state = any(method.state for method in facts.methods)
        driver = harness.driver_for(x.backend for x in facts.delegates)
        return CProgram(folder / HOST_LIBRARY, facts.firmware.symbol, signature_of(facts), has_state, driver, facts)
    methods = job.lower.facts(LowerFacts).methods
    return Program(folder / PROGRAM, folder / DELEGATES, job.shim, job.native, overlay=facts.overlay, methods=methods)


def outputs(
    program: Executable, samples: Series, signature: ProgramSignature, count: int | None = None
) -> Iterator[list[Tensor]]:
    """Yields the program's raw outputs for the first `count` iterations, from one unbroken run if it has state."""

    @functools.cache
    def caller() -> Caller:
        program.load()
        return program.caller(signature)

    def run(chunk: range) -> list[list[Any]]:
        call = caller()
        iterations = ((interface.encode(samples[at], signature.inputs), samples.event(at)) for at in chunk)
        return [[x.numpy() for x in call(*given)] for given in iterations]

    indices = range(min(count or len(samples), len(samples)))
    chunks = [indices[start : start + _CHUNK] for start in indices[::_CHUNK]]
    has_state = signature.feeds or program.has_state
    for results in _in_forks(program, run, chunks, 1 if has_state or len(chunks) < 3 else share.cores):
        yield from ([torch.from_numpy(array) for array in arrays] for arrays in results)


def isolated(program: Executable, work: Callable[[], T]) -> T:
    """Calls a function that loads the program and runs it."""
    (result,) = _in_forks(program, lambda _: work(), [None], 1)
    return result


def _in_forks(program: Executable, work: Callable[[Any], T], items: Sequence[object], processes: int) -> Iterator[T]:
    """Yields the results in order. The forks take the items in turns."""
    program.prepare()
    with ExitStack() as stack:
        forks = [stack.enter_context(Child(_explained(program)(work))) for _ in items[:processes]]
        waiting = deque[Child]()
        try:
            for item, fork in zip(items, itertools.cycle(forks)):
                fork.send(item)
                waiting.append(fork)
                if len(waiting) > _CHUNKS_AHEAD * processes:
                    yield waiting.popleft().receive()
            yield from (fork.receive() for fork in waiting)
        except Died as died:
            died.raise_if_killed("the runtime")
            raise Failed("the runtime crashed") from None


@contextmanager
def _explained(program: Executable) -> Iterator[None]:
    try:
        with captured() as output:
            yield
    except (Failed, MemoryError, OSError):
        raise  # the last two are the machine's failures, not the program's
    except Exception as error:
        # The runtime logs its reason, and raises only a number.
        print(output.getvalue())
        reasons = re.findall(r"^\[[\w.]+:\d+\] (.*(?:fail|not found|Missing|must|Expected).*)", output.getvalue(), re.M)
        raise Failed(failure.summary(error) if program.error or not reasons else reasons[0].strip()) from None
