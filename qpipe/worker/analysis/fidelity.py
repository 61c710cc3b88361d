"""Measures how close a simulated model is to the float one, by calibration samples alone."""

import math
import random
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.facts.precision import Fidelity
from qpipe.worker.analysis import scoring
from qpipe.worker.analysis.errors import Errors
from qpipe.worker.analysis.output_sources import Sources
from qpipe.worker.ir import eager, graphs, origins, sizes
from qpipe.worker.quantize.simulation import Samples, Simulation, Values

_MOST_SAMPLES = 256
_MOST_ROWS = 64


@dataclass(frozen=True)
class Split:
    """Divides the samples by number. A quarter is kept from recovery, which would flatter itself on the others."""

    fitting: tuple[int, ...]
    judging: tuple[int, ...]

    @classmethod
    def of(cls, count: int) -> Self:
        """Draws them at random, since samples often come class by class."""
        taken = min(count, _MOST_SAMPLES)
        drawn = random.Random(0).sample(range(count), taken)
        held = max(taken // 4, 1)
        return cls(tuple(drawn[held:] or drawn), tuple(drawn[:held]))

    def some(self, count: int) -> tuple[int, ...]:
        """Picks some samples, those for judging first."""
        return tuple(dict.fromkeys((*self.judging, *self.fitting)))[:count]


class Judge:
    """A classifier's probabilities move only on the few samples that it is unsure of, so they measure badly.

    The errors of its logits are much alike from sample to sample. Each is therefore tried on the logits of many.
    """

    def __init__(self, exact: Simulation, samples: Samples, split: Split, sources: list[Sources]) -> None:
        self._sources = sources
        self._samples, self._judging, self._logits = samples, split.judging, logits(exact)
        self._expected, rows = list[eager.Sample](), list[Tensor]()
        for values in exact.run(samples(), split.judging):
            self._expected.append(exact.results(values))
            rows += self._row(values)
        for values in exact.run(samples(), split.some(_MOST_ROWS)[len(split.judging) :] if self._logits else ()):
            rows += self._row(values)
        self._rows = torch.stack(rows) if rows else None

    def of(self, rounded: Simulation) -> Fidelity:
        actual, rows = list[eager.Sample](), list[Tensor]()
        for values in rounded.run(self._samples(), self._judging):
            actual.append(rounded.results(values))
            rows += self._row(values)
        errors = list(map(Errors, self._sources))
        for results in zip(self._expected, actual, strict=True):
            for own, wanted, got in zip(errors, *results, strict=True):
                own.add(wanted[None], got[None])
        fidelity = Fidelity(
            samples=len(actual),
            outputs_db=[own.variation_db for own in errors],
            part_db=min((part.sqnr_db for own in errors for part in own.parts()), default=None),
            column_db=min((column.sqnr_db for own in errors if (column := own.worst_column())), default=None),
        )
        if self._rows is None or not self._rows.isfinite().all():
            return fidelity

        floats, meter, loss = self._rows.softmax(1), scoring.Sqnr(), 0.0
        for row, exact_row, (output, *_) in zip(rows, self._rows, actual, strict=False):
            moved = (self._rows + row - exact_row).softmax(1)
            meter.add(floats, moved + output.flatten() - row.softmax(0))  # with the error of the softmax itself
            loss += float((floats.amax(1, keepdim=True) - floats.gather(1, moved.argmax(1, keepdim=True))).mean())
        first, *others = fidelity.outputs_db
        outputs_db = [first if self._logits is rounded.outputs[0] else meter.db, *others]
        return fidelity.model_copy(update={"outputs_db": outputs_db, "top1_loss": loss / len(actual)})

    def _row(self, values: Values) -> list[Tensor]:
        return [values[self._logits].flatten().clone()] if self._logits else []


def logits(simulation: Simulation) -> Node | None:
    """Finds the logits, if the first output is one row of scores or the softmax of one."""
    output = simulation.outputs[0]
    if output not in simulation.calls or not graphs.is_float(output):
        return None
    if not sizes.is_fixed(graphs.value(graphs.unobserved(output))):
        return None
    shape, origin = graphs.shape(graphs.unobserved(output)), origins.of(graphs.unobserved(output))
    if not (shape and math.prod(shape) == shape[-1] > 1):
        return None
    if not origin or origin.op != "softmax":
        return output
    parts = (node for node in simulation.calls if node.op == "call_function" and origins.of(node) == origin)
    return graphs.source(next(parts))
