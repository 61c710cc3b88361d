"""Finds state that leaves its calibrated range if the calls go on, such as a sum or a slow filter.

The same goes for the real numbers that are computed from a counter.

The float model goes through the calibration samples again and again with no reset: first calling all methods in turn,
and then one method alone, since firmware need not take turns. That ends once the state has settled.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts import FORWARD
from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import Overrun
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import counters, eager, iterations, names, origins
from qpipe.worker.ir.caller import Caller

_MARGIN = 0.1
"""An element may lie outside the range by this share of the range's largest magnitude, on average."""
_MARGIN_ALONE = 0.5
"""One method alone gets more: what the others leave is then constant, which a filter follows further than noise."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 64
_Range = tuple[float, float]


def find(module: GraphModule, model: ExportFacts, calibration: Series) -> list[Overrun]:
    run, found = _Run(module, model, calibration), dict[str, Overrun]()
    writers = {name for own in model.writers.values() for name in own} | {x.method for x in model.outputs if x.feeds}
    alone = [name for name in model.methods if name in writers and len(model.methods) - len(model.commands) > 1]
    with torch.no_grad():
        for method in (None, *dict.fromkeys((*alone, *model.commands))):
            # A cache with a position is full after some calls, and the model then fails by itself.
            with suppress(IndexError, RuntimeError):
                for overrun in run.overruns(method):
                    found.setdefault(overrun.state, overrun)
    return list(found.values())


class _Extent:
    """Tracks one state over some calls: its least and greatest value, and how far each element lay outside a range."""

    def __init__(self, within: _Range = (0, 0)) -> None:
        self.range, self._within = (0.0, 0.0), within
        self._outside, self._count = torch.zeros(()), 0

    def add(self, value: Tensor) -> None:
        value = value.double().nan_to_num(0, 0, 0)  # an infinity is meant, as the start of a running maximum
        self.range = min(self.range[0], float(value.min())), max(self.range[1], float(value.max()))
        self._outside, self._count = self._outside + (value - value.clamp(*self._within)).abs(), self._count + 1

    @property
    def excess(self) -> float:
        return float(self._outside.max()) / max(self._count, 1)


class _Run:
    def __init__(self, module: GraphModule, model: ExportFacts, samples: Series) -> None:
        self._counted, self._model, self._samples = counters.last_reals(module), model, samples
        module = eager.with_results_tapped(module, {node: self._tap(node) for node in self._counted})
        self._buffers = {name: module.get_buffer(names.encoded(name)) for name in model.state}
        restart, is_joined = eager.remembered(module), iterations.is_needed(model)
        self._methods = iterations.cut(module, model, iterations.unhook(module)) if is_joined else {FORWARD: module}
        self._caller = Caller(model, self._call, restart)
        self._extents: dict[str | Node, _Extent] = {}

    def overruns(self, method: str | None) -> Iterator[Overrun]:
        """Repeats calibration's own calls, and goes on with one method, or with all in turn if `method` is None."""
        calibrated, longest = self._calibrate()
        margin, reached = _MARGIN_ALONE if method else _MARGIN, dict(calibrated)
        call = partial(self._caller.one, method) if method else self._caller
        for epochs in range(1, _MOST_EPOCHS + 1):
            self._extents = {name: _Extent(within) for name, within in calibrated.items()}
            for sample in self._samples:
                call(sample)
            is_growing = epochs < _FEWEST_EPOCHS
            for name, extent in self._extents.items():
                (low, high), allowed = extent.range, margin * max(map(abs, calibrated[name]))
                if extent.excess > allowed:
                    yield Overrun(
                        state=name if isinstance(name, str) else self._counter_of(name),
                        through=None if isinstance(name, str) else origins.op_name(name),
                        method=method,
                        calibrated_calls=1 if method else longest,
                        range=calibrated[name],
                        calls=epochs * len(self._samples) + (0 if method else longest),
                        reached=low if calibrated[name][0] - low > high - calibrated[name][1] else high,
                    )
                    del calibrated[name]
                else:
                    is_growing |= max(reached[name][0] - low, high - reached[name][1]) > allowed / _MOST_EPOCHS
                    reached[name] = min(reached[name][0], low), max(reached[name][1], high)
            if not (is_growing and calibrated):
                return

    def _counter_of(self, node: Node) -> str:
        fed = {iterations.fed_buffer(output): self._model.inputs[at].label for output, at in self._model.feeds.items()}
        return fed.get(buffer := self._counted[node]) or names.decoded(buffer)

    def _calibrate(self) -> tuple[dict[str | Node, _Range], int]:
        """Returns each state's range, and the length of the longest sequence."""
        fed = (self._model.inputs[at] for at in self._model.feeds.values())
        states: list[str | Node] = [name for name, x in self._buffers.items() if x.is_floating_point() and x.numel()]
        states += [port.label for port in fed if "float" in port.dtype]
        states += self._counted
        self._extents = {name: _Extent() for name in states}
        length = longest = 0
        for row, sample in enumerate(self._samples):
            self._caller(sample, event := eager.event_of(sample) if row else eager.RESTART)
            self._note()  # before the next sample's event wipes it
            length = 1 if event else length + 1
            longest = max(longest, length)
        return {name: extent.range for name, extent in self._extents.items()}, longest

    def _call(self, method: str, inputs: list[Tensor]) -> eager.Sample:
        self._note()  # the initial values, or what the call before has left
        return eager.tensors(self._methods[method](*inputs))

    def _tap(self, node: Node) -> eager.Tap:
        def note(value: Tensor) -> Tensor:
            if node in self._extents:
                self._extents[node].add(value)
            return value

        return note

    def _note(self) -> None:
        fed = {self._model.inputs[at].label: value for at, value in self._caller.fed.items()}
        for name, value in (self._buffers | fed).items():
            if name in self._extents:
                self._extents[name].add(value)
