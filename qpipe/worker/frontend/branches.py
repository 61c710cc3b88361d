"""Finds the branches of a model that depend on a counter, and takes their other side, by concolic execution.

A counter is replaced by a number of the same value that notes each comparison made with it, or with what is computed
from it. A later run inverts those comparisons. So `if self.frames % 100_000 == 0` is entered without 100,000 calls.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Collection
from numbers import Integral, Real
from types import CodeType
from typing import Any

Site = tuple[CodeType, int]
"""A site is a bytecode instruction that compares."""

_MOST_INVERSIONS = 64
"""One run inverts one site at most this often, since a loop has to end."""


class Branches:
    """Records the comparisons of one run, and inverts those at the given sites."""

    def __init__(self, inverted: Collection[Site] = ()) -> None:
        self.sites = Counter[Site]()
        self.distances: set[int] = set()
        """Each is how far a watched number was from what it was compared with."""
        self.hashed: set[int] = set()
        """These watched numbers were looked up in a dict or a set, which compares without asking them."""
        self.constants: set[int] = set()
        """The code that looked them up has these numbers in its literal sets."""
        self._inverted = inverted

    def watched(self, value: Any) -> Any:
        """Wraps a number so that it reports its comparisons here. Any other value is returned unchanged."""
        if not isinstance(value, Real):
            return value
        number = _Int(value) if isinstance(value, Integral) else _Float(value)
        number.branches = self
        return number

    def decide(self, outcome: bool, distance: float) -> bool:
        frame = sys._getframe(2)  # past the number's own method
        self.sites[site := (frame.f_code, frame.f_lasti)] += 1
        if abs(distance) < sys.maxsize:
            self.distances.add(round(abs(distance)))
        return outcome != (site in self._inverted and self.sites[site] <= _MOST_INVERSIONS)


class _Watched:
    branches: Branches

    def __bool__(self) -> bool:
        return self.branches.decide(bool(_plain(self)), _plain(self))

    def __hash__(self) -> int:
        sets = (x for x in sys._getframe(1).f_code.co_consts if isinstance(x, frozenset | tuple))
        self.branches.constants.update(member for x in sets for member in x if type(member) is int)
        self.branches.hashed.add(round(_plain(self)))
        return hash(_plain(self))


class _Int(_Watched, int):
    pass


class _Float(_Watched, float):
    pass


def _plain(value: Any) -> Any:
    if isinstance(value, _Watched):
        return int.__int__(value) if isinstance(value, int) else float.__float__(value)  # type: ignore[arg-type]
    return value


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: _Watched, other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        return self.branches.decide(bool(compare(_plain(self), _plain(other))), _plain(self) - _plain(other))

    return method


def _arithmetic(compute: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Watched, *others: Any) -> Any:
        if not all(isinstance(x, Real) for x in others):
            return NotImplemented
        operands = list(map(_plain, (self, *others)))
        result = compute(*(reversed(operands) if is_reflected else operands))
        return tuple(map(self.branches.watched, result)) if isinstance(result, tuple) else self.branches.watched(result)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Watched, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(_Watched, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__")))
    setattr(_Watched, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), is_reflected=True))
for _function in (operator.neg, abs, round, divmod):
    setattr(_Watched, f"__{_function.__name__}__", _arithmetic(_function))
