"""Alters a module's Python variables for one run, to show whether its results depend on them.

Each perturbation takes the variables last, and assigns new values. Restoring their snapshot undoes that.
"""

import builtins
import io
import itertools
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qpipe.worker.frontend.branches import Branches
from qpipe.worker.frontend.snapshot import RANDOM_GENERATORS, Variable

Variables = Mapping[str, Variable]
_CLOCKS = (time, time.time, time.monotonic, time.perf_counter)


def disturbed(value: Any, sign: int = 1) -> Any:
    """Moves a number, or each element of an array, up or down. Any other value is returned unchanged."""
    if isinstance(value, bool | np.bool_):
        return not value
    if isinstance(value, Real):
        return value + sign
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return disturbed(torch.from_numpy(value.copy()), sign).numpy()
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.bool:
        return ~value
    # Not by one amount, which a softmax or a norm would take out again.
    return value + (sign * (1 + torch.rand_like(value)) * (1 + value.abs()) if value.is_floating_point() else sign)


@contextmanager
def disturbing(variables: Variables) -> Iterator[None]:
    for variable in variables.values():
        variable.assign(disturbed(variable.value))
    yield


@contextmanager
def taking(values: Variables, variables: Variables) -> Iterator[None]:
    """Gives each variable the value that it has in another snapshot."""
    for name in (name for name in variables if name in values):
        variables[name].assign(values[name].value)
    yield


def growth(earlier: Variable | None, later: Variable) -> int:
    """Counts the items that a list, a deque or a tuple has gained in one call."""
    if not (earlier and isinstance(later.value, list | deque | tuple) and type(earlier.value) is type(later.value)):
        return 0
    return (
        len(later.value) - len(earlier.value) if isinstance(later.value, tuple) else later.contents - earlier.contents
    )


@contextmanager
def skipping(calls: int, most_items: int, earlier: Variables, variables: Variables) -> Iterator[None]:
    """Advances the variables by some calls, supposing that each changes them as much as the one since `earlier`."""
    for name, variable in variables.items():
        value, before = variable.value, earlier.get(name)
        if grown := growth(before, variable):
            items = list(value)
            more = itertools.islice(itertools.cycle(items), max(min(calls * grown, most_items), 0))
            items = [*items, *more] if grown > 0 else items[max(calls, 0) * -grown :]
            variable.assign(deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items))
        elif before and _is_number(value) and _is_number(before.value):
            variable.assign(value + calls * (value - before.value))
        elif before and isinstance(value, Tensor | np.ndarray) and before.contents is not None:
            variable.assign(value + calls * (value - before.contents))
    yield


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


@contextmanager
def watching(branches: Branches, earlier: Variables, variables: Variables) -> Iterator[None]:
    """Makes numbers, and the lengths of growing lists, report each comparison that is made with them."""
    growing = [x.value for name, x in variables.items() if growth(earlier.get(name), x)]
    newest = {id(x[-1]) for x in growing if x and isinstance(x[-1], Tensor)}
    for variable in (x for x in variables.values() if _is_number(x.value)):
        variable.assign(branches.watched(variable.value))
    plain = builtins.len

    def length(sized: Any) -> Any:
        is_copy = type(sized) in (list, tuple) and not newest.isdisjoint(map(id, sized))  # from `items + [x]`
        return branches.watched(plain(sized)) if is_copy or any(sized is x for x in growing) else plain(sized)

    builtins.len = length if growing else plain
    try:
        yield
    finally:
        builtins.len = plain


def is_source(value: object) -> bool:
    """Tells whether an object gives another value each time, as an iterator, a random generator or a clock does."""
    is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    is_method = type(value).__name__.endswith("method") and isinstance(getattr(value, "__self__", 0), RANDOM_GENERATORS)
    return is_iterator or is_method or isinstance(value, RANDOM_GENERATORS) or any(value is x for x in _CLOCKS)


def random_functions() -> dict[str, Variable]:
    """Lists the functions of Python and numpy that draw from a global generator."""
    return {
        f"{module.__name__}.{name}": Variable(function, partial(setattr, module, name), module.__name__)
        for module in (random, np.random)
        for name in module.__all__
        if is_source(function := getattr(module, name)) and "seed" not in name and "state" not in name
    }


@contextmanager
def drawing(alter: Callable[[str, Any], Any], sources: Variables) -> Iterator[None]:
    """Passes each value that is drawn from a source through `alter`, which also gets the source's name."""
    with ExitStack() as stack:
        for name, source in sources.items():
            source.assign(_Source(source.value, partial(alter, name)))
            stack.callback(source.assign, source.value)
        yield


class _Source:
    def __init__(self, source: Any, alter: Callable[[Any], Any]) -> None:
        self._source, self._alter = source, alter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._alter(self._source(*args, **kwargs))

    def __iter__(self) -> "_Source":
        return self

    def __next__(self) -> Any:
        return self._alter(next(self._source))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._source, name)
        return _Source(found, self._alter) if callable(found) else found
