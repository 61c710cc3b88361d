"""Runs the program on a board, and compares its outputs with the host's and with the graphs'."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch

from qpipe.facts.board import BoardFacts, BoardFault
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import SelfTestFacts
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import Validate
from qpipe.worker.analysis import accuracy
from qpipe.worker.frontend.data import labels, script
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir.caller import Caller
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import exactness
from qpipe.worker.runtime.board import Board, estimated_cycles
from qpipe.worker.runtime.serial_link import BoardError, SerialLink
from qpipe.worker.steps.baseline import OUTPUTS
from qpipe.worker.steps.evaluate import SHIPPED, compare
from qpipe.worker.steps.selftest import LAST_BITS

_MOST_CYCLES = 1 << 31
"""Beyond this estimate, a counter of 32 bits may have wrapped unseen."""


def run(job: Validate, out: Path) -> BoardFacts:
    program, lowered = job.program.facts(ProgramFacts), job.lower.facts(LowerFacts)
    samples, engines = Series(job.samples.folder / "inputs"), [f"the board on {job.port}"]
    rows = _rows(job.count, len(samples), program, lowered)
    try:
        with closing(SerialLink(job.port, job.baud)) as link:
            board = Board(link, program, lowered, job.timeout)
            board.start(job.self_test.facts(SelfTestFacts).calls)
            call = Caller(lowered, board.call, board.restart)
            raw = (call(interface.encode(samples[row], lowered.inputs), samples.event(row)) for row in rows)
            compared = compare(job, raw, lowered.outputs, rows, out)
    except BoardError as error:
        return BoardFacts(engines=engines, fault=error.fault)
    differences = list(_differences(Series(out / SHIPPED), Series(job.evaluate.folder / SHIPPED), rows, lowered))
    exact, floats = _exact_methods(program, lowered), Series(job.baseline.folder / OUTPUTS).select(rows)
    counted = {x: each for x, each in board.cycles.items() if estimated_cycles(program.only(x)) < _MOST_CYCLES}
    return BoardFacts(
        engines=engines,
        fault=next((x for x in differences if x.method in exact), None),
        is_as_on_host=not differences,
        counter=board.counter,
        cycles={name: statistics.median_low(each) for name, each in counted.items() if all(each)},
        float_score=accuracy.score(*labels.scored(job.samples.folder, floats, lowered.outputs, rows=rows), job.metric),
        **compared,
    )


def _has_state(program: ProgramFacts, lowered: LowerFacts) -> bool:
    return bool(lowered.feeds) or any(method.state for method in program.methods)


def _rows(count: int, available: int, program: ProgramFacts, lowered: LowerFacts) -> Sequence[int]:
    """With state, only an unbroken run from the start has a reference. It begins with the calls of each command."""
    if _has_state(program, lowered) or lowered.commands:
        prelude = max((after.stop for _, _, after in script.repeats(lowered)), default=0)
        return range(min(prelude + count, available))
    count = min(count, available)
    return [index * available // count for index in range(count)]  # from all over, since files are often sorted


def _exact_methods(program: ProgramFacts, lowered: LowerFacts) -> set[str]:
    """Names the methods that give the same bits everywhere. Through state, one that does not affects the others."""
    exact = {method.name for method in program.methods if exactness.is_exact(method)}
    return set() if _has_state(program, lowered) and len(exact) < len(program.methods) else exact


def _differences(board: Series, host: Series, rows: Sequence[int], lowered: LowerFacts) -> Iterator[BoardFault]:
    """Both have real values, which are equal only if their codes are. A float output may differ in its last bits."""
    for row, actual, expected in zip(rows, board, host.select(rows), strict=True):
        for port, got, wanted in zip(lowered.outputs, actual, expected, strict=True):
            is_wrong = got != wanted
            errors = (got.double() - wanted.double()).abs()
            if wanted.is_floating_point() and wanted.numel():
                slack = 0 if port.scale else LAST_BITS * float(wanted.nan_to_num(0, 0, 0).abs().max())
                is_wrong = ~torch.isclose(got, wanted, rtol=0, atol=slack, equal_nan=True)
            if count := int(is_wrong.sum()):
                most = float(errors[is_wrong].max())
                amount = f"{most / port.scale:.0f} steps" if port.scale else f"{most:.4g}"
                values = f"{count:,} of {got.numel():,} values differ from the host's, by up to {amount}"
                problem = f'the board gets "{port.name}" wrong in sample {row}: {values}'
                yield BoardFault(cause="outputs", problem=problem, method=port.method)
