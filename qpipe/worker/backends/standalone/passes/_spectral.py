"""Works out what the calls around an FFT compute, by running them on test values. So their spelling does not matter."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Constants
from qpipe.worker.ir.spectra import frames_of

_LINEAR = (*MATRIX_PRODUCTS, "add", "div", "einsum", "mean", "mul", "neg", "rsub", "sub", "sum", "to", "type_as")
_OF_POWERS = (*_LINEAR, "hypot", "linalg_vector_norm", "norm", "pow", "sqrt", "square")
"""None of these has a bend, such as a clamp's, that random values could miss."""
_TOLERANCE = 1e-5
_LOUD = 2.0**20
"""Beside this amplitude, a model's epsilons vanish."""

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Frames:
    """Holds the arguments of `frames_of` and the window, which together give an FFT its operand."""

    signal: Node
    window: Tensor
    count: int
    hop: int
    start: int
    reflects: bool
    emphasis: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Bands:
    """Says that a node has the result of `spectrogram` with these arguments."""

    result: Node
    power: int = 0
    floor: float = 0
    bank: Tensor | None = None
    is_transposed: bool = False
    """The frames are its last axis."""


class Prober:
    def __init__(self, constants: Constants) -> None:
        self._constants, self._generator = constants, torch.Generator().manual_seed(0)

    def frames(self, operand: Node) -> Frames:
        """Goes as far towards the input as the calls only scale, emphasize, pad, frame and window one signal."""
        fitting = filter(None, (self._framed(source, operand) for source in reversed(self._sources(operand))))
        frames = next(fitting)  # at the least, the operand is its own frames
        emphasized = (self._emphasized(source, frames) for source in reversed(self._sources(frames.signal)[1:]))
        return next(filter(None, emphasized), frames)

    def bands(self, transform: Node, batch: int, may_join: Callable[[Node], bool]) -> Bands:
        """Goes as far towards the output as the calls only take powers or magnitudes, and sum them."""
        results = self._results(transform, may_join)
        return next(filter(None, (self._banded(transform, x, batch) for x in reversed(results))), Bands(transform))

    def _operands(self, node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if x not in self._constants]

    def _sources(self, end: Node) -> list[Node]:
        """Lists the tensors of which `end` is a function by linear calls alone, with the nearest first."""
        found, frontier = [], {end}
        while True:
            node = max(frontier)
            if len(frontier) == 1 and getattr(graphs.value(node), "dtype", None) in (torch.float32, torch.int16):
                found += [node] if graphs.shape(node) else []
            if not (_is_pure(node, _LINEAR) and graphs.is_float(node)):
                return found
            frontier = frontier - {node} | {*self._operands(node)}

    def _results(self, start: Node, may_join: Callable[[Node], bool]) -> list[Node]:
        """Lists the later tensors through which all uses of `start` go, with the nearest first."""
        found, inside, waiting = [], {start}, set(graphs.users(start))
        while waiting and _is_pure(node := min(waiting), _OF_POWERS) and may_join(node):
            if not inside.issuperset(self._operands(node)):
                break
            is_the_only_way = waiting == {node}
            inside.add(node)
            waiting = waiting - {node} | {*graphs.users(node)}
            found += [node] if is_the_only_way and isinstance(graphs.value(node), Tensor) else []
        return found

    def _function(self, source: Node, result: Node) -> Function:
        calls = graphs.reachable(result, lambda x: [] if x is source or x in self._constants else x.all_input_nodes)
        fixed = {x: self._constants[x] for x in calls if x in self._constants}

        def compute(x: Tensor) -> Tensor:
            values: dict[Node, Any] = fixed | {source: x.reshape(graphs.shape(source)).to(graphs.value(source).dtype)}
            for node in sorted(set(calls) - values.keys()):
                values[node] = graphs.evaluate(node, values.__getitem__)
            return values[result].double()  # type: ignore[no-any-return]

        return compute

    def _noise(self, *shape: int) -> Tensor:
        return torch.randint(-9999, 9999, shape, generator=self._generator).double()

    def _framed(self, source: Node, operand: Node) -> Frames | None:
        function, size, (batch, length) = self._function(source, operand), graphs.shape(operand)[-1], _rows(source)
        count, rest = divmod(_rows(operand)[0], batch)
        if rest or not count or function(torch.zeros(batch, length)).any():
            return None

        def first_rows(x: Tensor) -> Tensor:
            return function(x.expand(batch, -1)).reshape(batch, count, size)[0]

        # Two digits of each sample's place, since the source may be int16.
        weights, places = first_rows(torch.ones(length)), torch.arange(length)
        high, low = ((first_rows(x) / weights).round() for x in (places // 256, places % 256))
        offsets = (256 * high + low - torch.arange(size)).where(weights != 0, torch.nan)
        starts = [int(row.mode()[0]) if len(row := x[x.isfinite()]) else 0 for x in offsets[count // 2 :][:2]]
        hop = starts[1] - starts[0] if count > 2 else starts[0] - int(offsets[0].nan_to_num(0.5).mode()[0])
        window = weights.gather(0, weights.abs().argmax(0, keepdim=True))[0]
        signal = self._noise(batch, length)
        for reflects in (False, True):
            framing = count, hop, starts[0] - count // 2 * hop, reflects
            if hop >= 0 and _are_close(frames_of(signal, size, *framing, ()) * window, function(signal)):
                return Frames(source, window.float(), *framing)
        return None

    def _emphasized(self, source: Node, frames: Frames) -> Frames | None:
        function, (batch, length) = self._function(source, frames.signal), _rows(source)
        shorter = length - _rows(frames.signal)[1]
        if (
            batch != _rows(frames.signal)[0]
            or shorter not in (0, 1)
            or length < 4
            or function(torch.zeros(batch, length)).any()
        ):
            return None
        impulses = (torch.eye(3, length)[at].expand(batch, -1) for at in range(3))
        first, second, third = (function(x).reshape(batch, -1)[0] for x in impulses)
        gain = third[2 - shorter]
        factors = torch.stack([third[3 - shorter], first[0], second[0]][: 1 if shorter else 3]) / gain
        signal = self._noise(batch, length)
        fitted = gain * frames_of(signal, length - shorter, 1, 0, 0, False, factors.tolist())
        if not ((factors.abs() <= 1).all() and _are_close(fitted, function(signal))):
            return None
        return Frames(
            source, frames.window * gain, frames.count, frames.hop, frames.start, frames.reflects, factors.tolist()
        )

    def _banded(self, transform: Node, result: Node, batch: int) -> Bands | None:
        function, bins = self._function(transform, result), graphs.shape(transform)[-1]
        count = graphs.value(transform).numel() // (2 * bins * batch)
        if graphs.value(result).numel() % (batch * count):
            return None
        spectrum = self._noise(batch, count, 2, bins) / 9999
        spectrum[..., 1, [0, -1]] = 0  # as for any real signal
        for is_transposed, power in itertools.product((False, True), (2, 1)):

            def by_frame(x: Tensor, is_transposed: bool = is_transposed) -> Tensor:
                return x.reshape(batch, -1, count).mT if is_transposed else x.reshape(batch, count, -1)

            floor = self._floor(transform, result) if power == 1 else 0
            # Doubling the spectrum has to scale the result, which rules out most nodes at once.
            if not _are_close(function(spectrum * 2 * _LOUD), function(spectrum * _LOUD) * 2**power):
                continue
            bank = torch.cat([by_frame(function(x * _LOUD)).flatten(0, 1) for x in _one_bin_each(batch, count, bins)])
            bank = (bank[:bins] - by_frame(function(0 * spectrum))[0, 0]).T / _LOUD**power
            bank = bank.where(bank.abs() > 1e-9 * bank.max(), 0)
            tests = spectrum, 0 * spectrum  # only silence shows a small constant term
            fitted = ((x.square().sum(2) + floor) ** (power / 2) @ bank.T for x in tests)
            if (bank >= 0).all() and all(map(_are_close, fitted, map(by_frame, map(function, tests)))):
                is_identity = len(bank) == bins and _are_close(bank, torch.eye(bins).double())
                return Bands(result, power, floor, None if is_identity else bank.float(), is_transposed)
        return None

    def _floor(self, transform: Node, result: Node) -> float:
        """Gives what is added to each power before its root is taken, in the units of that power."""
        calls = graphs.reachable(result, lambda x: [] if x is transform else self._operands(x))
        roots = [x for x in calls if graphs.is_call(x, "sqrt") or (graphs.is_call(x, "pow") and x.args[1] == 0.5)]
        if not roots:
            return 0
        radicand = self._function(transform, graphs.source(roots[0]))
        silent, loud = (radicand(torch.full(graphs.shape(transform), x)).max() for x in (0, _LOUD))
        return float(silent / (loud - silent) * 2 * _LOUD**2)


def _is_pure(node: Node, names: tuple[str, ...]) -> bool:
    return (graphs.moves_data(node) or graphs.is_call(node, *names)) and not graphs.mutates(node)


def _rows(node: Node) -> tuple[int, int]:
    length = graphs.shape(node)[-1]
    return graphs.value(node).numel() // length, length


def _one_bin_each(batch: int, count: int, bins: int) -> Iterator[Tensor]:
    """Yields spectra whose frames, taken together, have a 1 in each bin in turn."""
    for first in range(0, bins, batch * count):
        real = (torch.arange(first, first + batch * count)[:, None] == torch.arange(bins)).double()
        yield torch.stack([real, 0 * real], 1)


def _are_close(fitted: Tensor, given: Tensor) -> bool:
    is_same_size = fitted.numel() == given.numel()
    return is_same_size and bool((fitted.flatten() - given.flatten()).abs().max() <= _TOLERANCE * given.abs().max())
