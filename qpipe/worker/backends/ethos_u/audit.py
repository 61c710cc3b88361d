"""Runs the command streams of a .pte from any source: against their graphs if it has them, or on their own."""

from contextlib import suppress

import numpy as np

from qpipe.errors import QpipeError
from qpipe.facts.program import StreamCheck
from qpipe.worker.backends.ethos_u.interpreter import Interpreter, StreamError
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob
from qpipe.worker.backends.ethos_u.vela import blame, comparison
from qpipe.worker.backends.ethos_u.vela.comparison import NOISES, Expectation
from qpipe.worker.backends.ethos_u.vela.compiler import Stream, Vela
from qpipe.worker.backends.tosa.graph import Graph
from qpipe.worker.pte.support import CannotRun, Payload

_CASES = 4


def check(payload: Payload) -> StreamCheck:
    return _in_another_format(payload) or _against_its_graph(payload) or _on_its_own(payload)


def _in_another_format(payload: Payload) -> StreamCheck | None:
    with suppress(StreamError):  # which running it reports
        if (Blob.read(payload.blob, dict(payload.named_data)).driver_payload or b"").startswith(b"COP2"):
            return StreamCheck(cases=0, fault="it is in Vela's format COP2, and the runtime loads only COP1")
    return None


def _against_its_graph(payload: Payload) -> StreamCheck | None:
    """Gives None unless the graph is there and is the one behind the blob, which it shows by compiling to it."""
    if not payload.folder:
        return None
    try:
        compiled = Vela.of(payload.options, payload.folder).compile(data := payload.graph())
    except (CannotRun, QpipeError):
        return None
    if not (stream := _as_shipped(compiled, payload.blob)) or comparison.loops(graph := Graph.read(data)):
        return None
    expected = Expectation.stacked(graph, comparison.completed(data, comparison.random_cases(graph.main, _CASES)))
    if not len(expected):
        return None
    fault = comparison.fault(stream, graph.main, expected)
    differs = fault and not blame.hazard_behind(fault, stream)
    operation = blame.first_wrong_operation(stream, expected) if differs else None
    return StreamCheck(cases=len(expected), fault=fault, operation=operation)


def _as_shipped(compiled: Stream, blob: bytes) -> Stream | None:
    """A build may have lowered BLOCKDEP in what Vela gave."""
    if compiled.blob == blob:
        return compiled
    with suppress(StreamError):
        if compiled.early_starts and (lowered := compiled.with_lowered_blockdep()).blob == blob:
            return lowered
    return None


def _on_its_own(payload: Payload) -> StreamCheck:
    """With no graph, a stream still has to stay in its regions, to have no hazard, and to write all that it reads."""
    try:
        blob = Blob.read(payload.blob, dict(payload.named_data))
        if blob.driver_payload is None or blob.constants is None or blob.has_state:
            return StreamCheck(cases=0)
        interpreter, random = Interpreter(blob), np.random.default_rng(0)
        if interpreter.hazards:
            return StreamCheck(cases=0, fault=str(interpreter.hazards[0]))
        if interpreter.branches:
            return StreamCheck(cases=0)
        # A 32-bit input is most often an index, and only 0 is sure to be in range.
        inputs = [
            random.integers(256 if x.element_bytes < 4 else 1, size=(_CASES, x.bytes), dtype=np.uint8)
            for x in blob.inputs
        ]
        runs = [interpreter.run(inputs, noise=noise) for noise in NOISES]
    except StreamError as error:
        return StreamCheck(cases=0, fault=str(error))
    for index, (first, second) in enumerate(zip(*runs, strict=True)):
        if (first != second).any():
            return StreamCheck(cases=0, fault=f"its output {index} changes with what the scratch held")
    return StreamCheck(cases=0)
