"""Works out what each Ethos-U partition has to give on samples and on random inputs, whatever Vela's settings."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from qpipe import targets
from qpipe.facts.model import LowerFacts
from qpipe.host.children import Child, Died
from qpipe.jobs import PROGRAM, Probe
from qpipe.worker.analysis.representatives import representatives
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.comparison import Case, Expectation
from qpipe.worker.backends.tosa import delegate, reference_model
from qpipe.worker.backends.tosa.graph import Block, Graph
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from qpipe.worker.process import share
from qpipe.worker.pte.file import Pte
from qpipe.worker.quantize import interface
from qpipe.worker.runtime.program import Program

Recording = dict[bytes, list[Case]]
"""A recording has the cases of each graph."""

_FEWEST, _MOST = 2, 16
_MACS = 200_000_000
"""The reference model takes about a second for these, and gets as many cases of each kind as they pay for."""


def probe(job: Probe, out: Path) -> None:
    pte = Pte((job.lower.folder / PROGRAM).read_bytes())
    payloads = {x.index: x.blob for x in pte.payloads() if targets.delegate_kind(x.id).has_streams}
    graphs = {data: Graph.read(data) for data in payloads.values()}
    macs = sum(_macs(graph.main) for graph in graphs.values())
    count = min(max(_MACS // max(macs, 1), _FEWEST), _MOST)
    with Child(lambda: _recorded(job, count)) as child:
        child.send()
        recording = functools.cache(lambda: _received(child))
        if share.cores == 1:
            recording()
        expected = {data: _expectation(data, graph, count, recording) for data, graph in graphs.items()}
    for index, data in payloads.items():
        expected[data].save(out / f"{index}.npz")


def _received(child: Child) -> Recording:
    """Returns no samples if the program fails, which is for the evaluation to report."""
    with suppress(Exception):
        try:
            return dict(child.receive())
        except Died as died:
            died.raise_if_killed("the runtime")
    return {}


def _expectation(data: bytes, graph: Graph, count: int, recording: Callable[[], Recording]) -> Expectation:
    def samples() -> list[Case]:
        return recording().get(data, [])

    inputs = comparison.random_cases(graph.main, 0 if comparison.loops(graph) else count, samples)
    random = list(comparison.completed(data, inputs))  # while the samples run
    return Expectation.stacked(graph, [*samples(), *random])


def _macs(block: Block) -> int:
    """Counts any other operator as one multiplication for each result."""
    return sum(block.macs(x) or math.prod(block.tensors[x.output].shape) for x in block.computations)


def _recorded(job: Probe, count: int) -> Recording:
    """Records the inputs and outputs of each delegate call, in the program whose delegates still hold their graphs."""
    if not job.samples:
        return {}
    lowered = job.lower.facts(LowerFacts)
    program = Program(job.lower.folder / PROGRAM, None, job.shim, False, methods=lowered.methods)
    chosen = representatives(Series(job.samples.folder / "inputs"), count)
    seen: Recording = {}

    def call(graph: bytes, values: list[Tensor]) -> None:
        before = [delegate.memory(value).copy() for value in values]  # an output may take an input's place
        delegate.call(graph, values)
        taken = len(reference_model.io(graph)[0])
        seen.setdefault(graph, []).append([*before[:taken], *(delegate.memory(x).copy() for x in values[taken:])])

    with suppress(Exception):
        program.load(program.handlers() | dict.fromkeys(program.backends, call))
        caller = program.caller(lowered)
        for sample in chosen:
            caller(interface.encode(sample, lowered.inputs), eager.event_of(sample))
    return seen
