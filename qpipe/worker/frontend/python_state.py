"""Finds the state that a module keeps in Python, where a graph cannot keep it.

A program remembers nothing but buffers. So on the same buffers and inputs a call has to have the same effect, whatever
earlier calls have left in Python variables. Where a call changes such a variable, that is tested: from the module as it
was made, after some calls, and with the variable put where many more calls would take it. A cached constant, a counter
for a log and activations that are kept for debugging all pass.
"""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import Enum
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from qpipe.errors import QpipeError
from qpipe.worker.frontend import perturbations
from qpipe.worker.frontend.branches import Branches, Site
from qpipe.worker.frontend.perturbations import Variables
from qpipe.worker.frontend.snapshot import Snapshot, Variable, is_same
from qpipe.worker.ir import eager
from qpipe.worker.process import usercode

Call = Callable[[int], eager.Sample]
"""Calls a method on one of three sets of inputs, of which the first is the example."""
_Buffers = dict[str, Tensor]
_Effect = list[eager.Sample] | None
"""An effect lists the outputs and then the buffers after each of some calls. It is None if a call fails."""
_Perturbation = Callable[[Variables], AbstractContextManager[object]]

_ROUNDING = 1e-5
_SKIPS = (-5, -3, 13, 131, 1_031, 10_037, 1_000_003)
"""Counters are moved by these numbers of calls. One that is set back passes zero, a multiple of any period."""
_MOST_DISTANCES = 16
_MOST_PATHS = 64
_MOST_ITEMS = 131
"""A list grows by at most this many items, unless the model compares its length with more."""
_LONGEST_CYCLE = 32
"""State that is not a number cannot be skipped ahead, so it is followed for this many calls."""


class PythonState:
    """Finds a module's Python state. Make it before the first call, and `examine` it after one call of each method."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._random = module, _random_state()
        self._start = Snapshot(module)

    def examine(self, calls: Mapping[str, Call], first_result: eager.Sample) -> list[str]:
        """Names the variables that the results depend on. `first_result` is what the first method returned."""
        written = self._start.overwritten()
        weights = set(map(id, self._module.parameters())) - written
        used, drew = Snapshot(self._module, weights), _random_state() != self._random
        self._start.restore()
        _make_buffers(self._module, written)
        runner = _Runner(self._module, calls, weights)
        self._start = fresh = runner.snapshot()
        sources = {name: x for name, x in fresh.variables.items() if perturbations.is_source(x.value)}
        sources |= perturbations.random_functions() if drew else {}
        if not (sources or runner.changes(fresh, used)):
            return []
        with torch.no_grad():
            self._start = runner.warmed(fresh)
            found = next(filter(None, _dependences(runner, fresh, self._start, sources, first_result)), {})
        self.restore()
        return list(dict.fromkeys(name.removeprefix("self.") for name in _outermost(found)))

    def restore(self) -> None:
        """Puts the module in the state to export it in: its caches filled, and its buffers at their initial values."""
        self._start.restore()


class _Runner:
    """Calls the methods from some state of the Python variables, with some values in the buffers."""

    def __init__(self, module: nn.Module, calls: Mapping[str, Call], weights: set[int]) -> None:
        self.calls, self._module, self._weights = calls, module, weights
        self._tensors = dict(module.named_buffers(remove_duplicate=False))
        self.initial = self.buffers()

    def snapshot(self) -> Snapshot:
        return Snapshot(self._module, self._weights)

    def buffers(self) -> _Buffers:
        now = self._module.named_buffers(remove_duplicate=False)
        return {name: x.clone() for name, x in now if name in self._tensors}

    def changes(self, earlier: Snapshot, later: Snapshot) -> dict[str, Variable]:
        """Finds the variables that differ, except buffers under any name. Each comes from `later`, if it is there."""
        sides, names = (earlier.variables, later.variables), {f"self.{name}" for name in self._tensors}
        buffers = {id(side[name].value) for side in sides for name in names if name in side}
        return {
            name: later.variables.get(name) or earlier.variables[name]
            for name in earlier.changes(later)
            if not all(name in side and id(side[name].value) in buffers for side in sides)
        }

    def enter(self, state: Snapshot, buffers: _Buffers) -> None:
        state.restore()
        for name, value in buffers.items():
            owner, _, field = name.rpartition(".")
            own = self._tensors[name]
            filled = own.copy_(value) if own.shape == value.shape else value.clone()
            vars(self._module.get_submodule(owner))["_buffers"][field] = filled
        usercode.seed(0)

    def warmed(self, fresh: Snapshot) -> Snapshot:
        """Records the state after one call of each method, with the buffers as they were before."""
        at_first = self._written(fresh)
        warm = self.snapshot()
        for name in at_first - self._written(warm):  # a cache, which has to stay filled
            del self._tensors[name], self.initial[name]
        self.enter(warm, self.initial)
        return self.snapshot()

    def _written(self, state: Snapshot) -> set[str]:
        self.enter(state, self.initial)
        written = set[str]()
        for call in self.calls.values():
            with suppress(QpipeError):
                call(0)
            written |= {name for name, x in self.buffers().items() if not is_same(x, self.initial[name])}
        return written

    def effect(
        self, state: Snapshot, buffers: _Buffers, altered: Callable[[], AbstractContextManager[object]]
    ) -> _Effect:
        """Runs each method, and after it one iteration of all methods, in which a flag that it has set would show."""
        effect = []
        for first in self.calls.values():
            self.enter(state, buffers)
            try:
                with altered():
                    for call in (partial(first, 1), *(partial(x, 2) for x in self.calls.values())):
                        effect.append((*(x.clone() for x in call()), *self.buffers().values()))
            except Exception:  # an altered variable may have a value that the model is right to reject
                return None
        return effect


class _Trial:
    """Compares the effect of calls from one state with their effect once some variables have been altered."""

    def __init__(self, runner: _Runner, state: Snapshot, buffers: _Buffers) -> None:
        self.state, self._runner, self._buffers = state, runner, buffers
        self._expected = runner.effect(state, buffers, nullcontext)

    def run(self, perturbation: _Perturbation, variables: Variables) -> _Effect:
        return self._runner.effect(self.state, self._buffers, partial(perturbation, variables))

    def blamed(self, perturbation: _Perturbation, variables: Variables) -> Variables:
        """Finds the variables that change the effect when altered alone, or all if they do so only together."""

        def matter(some: Variables) -> bool:
            return (effect := self.run(perturbation, some)) is not None and not _is_alike(self._expected, effect)

        if not (variables and matter(variables)):
            return {}
        return {name: x for name, x in variables.items() if matter({name: x})} or variables

    def against(self, other: Snapshot) -> Variables:
        """Finds the variables through which calls from another state differ."""
        changed = self._runner.changes(other, self.state)
        if not changed or _is_alike(self._expected, self._runner.effect(other, self._buffers, nullcontext)):
            return {}
        return self.blamed(partial(perturbations.taking, other.variables), changed) or changed

    def explored(self, watching: Callable[[Branches], _Perturbation], variables: Variables) -> Iterator[Variables]:
        """Takes the other side of each branch that depends on the variables, and of each branch that this leads to."""
        paths = [frozenset[Site]()]

        def inverting(sites: frozenset[Site], runs: list[Branches], some: Variables) -> AbstractContextManager[object]:
            runs.append(Branches(sites))
            return watching(runs[-1])(some)

        for inverted in paths:
            runs: list[Branches] = []
            yield self.blamed(partial(inverting, inverted, runs), variables)
            further = dict.fromkeys(inverted | {site} for run in runs for site in run.sites)
            paths += [path for path in further if path not in paths][: _MOST_PATHS - len(paths)]


def _dependences(
    runner: _Runner, fresh: Snapshot, start: Snapshot, sources: Variables, first_result: eager.Sample
) -> Iterator[Variables]:
    """Runs each test in turn, and yields the variables that fail it."""
    trial = _Trial(runner, start, runner.initial)
    yield from _on_sources(runner, trial, sources, first_result)
    yield trial.against(fresh)
    runner.enter(start, runner.initial)
    for call in reversed(list(runner.calls.values())):  # `forward` last, since a reset would empty the buffers
        call(0)
    buffers = runner.buffers()
    trial = _Trial(runner, start, buffers)
    for call in runner.calls.values():
        runner.enter(start, buffers)
        states = []
        for inputs in (1, 2):
            call(inputs)
            states.append(runner.snapshot())
        yield trial.against(states[-1])
        if moving := {name: x for name, x in runner.changes(*states).items() if name in states[-1].variables}:
            yield from _on_later_calls(_Trial(runner, states[-1], buffers), states[0].variables, moving)
        if any(isinstance(x.value, str | bool | Enum) or callable(x.value) for x in moving.values()):
            for _ in range(_LONGEST_CYCLE):
                runner.enter(states[-1], buffers)
                call(0)
                states[-1] = runner.snapshot()
                yield trial.against(states[-1])


def _on_sources(runner: _Runner, trial: _Trial, sources: Variables, first_result: eager.Sample) -> Iterator[Variables]:
    """Tests iterators, random generators and clocks, by altering their values as they are drawn."""
    used: dict[str, Variable] = {}

    def noted(name: str, value: object) -> object:
        used[name] = sources[name]
        return value

    if sources:
        trial.run(partial(perturbations.drawing, noted), sources)
    if not used:
        return
    yield trial.blamed(partial(perturbations.drawing, lambda _, x: perturbations.disturbed(x, 1)), used)
    yield trial.blamed(partial(perturbations.drawing, lambda _, x: perturbations.disturbed(x, -1)), used)
    yield from trial.explored(lambda branches: partial(perturbations.drawing, lambda _, x: branches.watched(x)), used)
    runner.enter(trial.state, runner.initial)
    if not _is_alike([first_result], [next(iter(runner.calls.values()))(0)]):  # an iterator cannot be put back
        yield {name: x for name, x in used.items() if isinstance(x.value, Iterator)}


def _on_later_calls(trial: _Trial, earlier: Variables, moving: Variables) -> Iterator[Variables]:
    """Tests variables that change with every call, and that may take effect only after many."""
    variables = trial.state.variables
    yield trial.blamed(perturbations.disturbing, _stored(variables, moving))
    counting = {
        name: x
        for name, x in moving.items()
        if isinstance(x.value, int | float | np.generic | np.ndarray)
        or (isinstance(x.value, Tensor) and x.value.numel() == 1)
        or perturbations.growth(earlier.get(name), x)
    }
    if not counting:
        return
    yield from trial.explored(lambda branches: partial(perturbations.watching, branches, earlier), counting)
    trial.run(partial(perturbations.watching, seen := Branches(), earlier), counting)
    keys = {key for x in variables.values() if isinstance(x.value, dict | set | frozenset) for key in x.value}
    ahead = {key - x for x in seen.hashed for key in keys | seen.constants if type(key) is int and key > x + 2}
    for calls in (*sorted(seen.distances | ahead)[:_MOST_DISTANCES], *_SKIPS):
        most_items = calls if calls in seen.distances else _MOST_ITEMS
        yield trial.blamed(partial(perturbations.skipping, calls, most_items, earlier), counting)


def _stored(variables: Variables, moving: Variables) -> Variables:
    """Picks the arrays that change, and the rest of any delay line that holds one, whose old items may all be alike."""
    lines = {x.parent for x in moving.values() if x.parent and isinstance(variables[x.parent].value, list | deque)}
    rotating = {name for name in lines if name in moving or isinstance(variables[name].value, deque)}
    return {
        name: x
        for name, x in variables.items()
        if x.parent in rotating or (isinstance(x.value, Tensor | np.ndarray) and (name in moving or x.parent in lines))
    }


def _is_alike(one: _Effect, other: _Effect) -> bool:
    if one is None or other is None:
        return one is other
    return all(len(x) == len(y) and all(map(_is_close, x, y)) for x, y in zip(one, other, strict=True))


def _is_close(one: Tensor, other: Tensor) -> bool:
    """Compares up to rounding, since a first call may round differently from later ones that use its cache."""
    if is_same(one, other):
        return True
    if one.shape != other.shape or not one.is_floating_point():
        return False
    one, other = (x.double().nan_to_num(0, 0, 0) for x in (one, other))
    return bool(torch.dist(one, other) <= _ROUNDING * torch.linalg.vector_norm(one))


def _outermost(variables: Variables) -> Iterator[str]:
    """Names a list or a tuple in place of its items, and a variable in place of all that it holds."""
    for name, variable in variables.items():
        if variable.parent not in variables:
            yield variable.parent if name.removeprefix(variable.parent).strip("[]").isdecimal() else name


def _make_buffers(module: nn.Module, written: set[int]) -> None:
    """Turns each parameter or plain tensor attribute that a call writes in place into a buffer, since it is state."""
    for owner in module.modules():
        for name, value in [*vars(owner).items(), *owner.named_parameters(recurse=False)]:
            if id(value) in written:
                delattr(owner, name)
                owner.register_buffer(name, value.detach(), persistent=False)


def _random_state() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state())
