"""Run a program on many samples, in processes of its own: it may crash, and most programs can share out the work."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, TypeVar

import torch
from torch import Tensor

from qpipe.errors import KILLS, Killed
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts
from qpipe.facts.signature import ProgramSignature
from qpipe.jobs import DELEGATES, PROGRAM, Execution
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.process import failure, share
from qpipe.worker.process.console import captured
from qpipe.worker.pte import contents
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime.program import Program

T = TypeVar("T")
_CHUNK = 8
_inherited: dict[str, Any] = {}
"""How a forked process gets what cannot be pickled."""


class _Forks(ForkContext):
    """Keeps its processes, so that their ends tell a program's crash from a kill, which says nothing of the program."""

    def __init__(self) -> None:
        self.started: list[ForkProcess] = []

    def Process(self, **keywords: Any) -> ForkProcess:  # type: ignore[override]
        self.started.append(ForkProcess(**keywords))
        return self.started[-1]

    def cause(self) -> Failed | Killed:
        if any(process.exitcode and -process.exitcode not in KILLS for process in self.started):
            return Failed("the runtime crashed")
        return Killed("the runtime")


def program_of(job: Execution) -> Program:
    folder, overlay = job.program.folder, job.program.facts(ProgramFacts).overlay
    methods = job.lower.facts(LowerFacts).methods
    return Program(folder / PROGRAM, folder / DELEGATES, job.shim, job.native, overlay=overlay, methods=methods)


def outputs(
    program: Program, samples: Series, signature: ProgramSignature, count: int | None = None
) -> Iterator[list[Tensor]]:
    """The program's raw outputs for the first so many rounds, in one unbroken run if it has state."""
    program.prepare()
    indices = range(min(count or len(samples), len(samples)))
    chunks = [indices[start : start + _CHUNK] for start in indices[::_CHUNK]]
    has_state = signature.feeds or any(method.state for method in contents.describe(program.pte).methods)
    serial = has_state or len(chunks) < 3
    _inherited.update(program=program, samples=samples, signature=signature, caller=None)
    with _pool(1 if serial else share.cores) as pool:
        for results in pool.map(_run, chunks):
            yield from ([torch.from_numpy(array) for array in arrays] for arrays in results)


def isolated(program: Program, work: Callable[[], T]) -> T:
    """What a function gives that loads the program and runs it."""
    program.prepare()
    _inherited.update(program=program, work=work)
    with _pool(1) as pool:
        result: T = pool.submit(_work).result()
    return result


@contextmanager
def _pool(processes: int) -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(processes, forks := _Forks()) as pool:
        try:
            yield pool
        except BrokenProcessPool:
            pool.shutdown()
            raise forks.cause() from None
        finally:
            pool.shutdown(cancel_futures=True)


def _work() -> Any:
    with _explained(_inherited["program"]):
        return _inherited["work"]()


def _run(indices: range) -> list[list[Any]]:
    program, samples, signature = (_inherited[name] for name in ("program", "samples", "signature"))
    with _explained(program):
        if not _inherited["caller"]:
            program.load()
            _inherited["caller"] = program.caller(signature)
        rounds = ((interface.encode(samples[at], signature.inputs), samples.event(at)) for at in indices)
        return [[x.numpy() for x in _inherited["caller"](*given)] for given in rounds]


@contextmanager
def _explained(program: Program) -> Iterator[None]:
    try:
        with captured() as output:
            yield
    except (MemoryError, OSError):
        raise  # the machine's failures, not the program's
    except Exception as error:
        # The runtime logs its reason, and raises only a number.
        print(output.getvalue())
        reasons = re.findall(r"^\[[\w.]+:\d+\] (.*(?:fail|not found|Missing|must|Expected).*)", output.getvalue(), re.M)
        ours = program.bridge and program.bridge.error
        raise Failed(failure.summary(error) if ours or not reasons else reasons[0].strip()) from None
