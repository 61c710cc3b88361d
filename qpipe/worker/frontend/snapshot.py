"""Records all the Python variables that a module can reach, to see which ones a call changes and to put them back.

That takes in its attributes and its layers', the containers and helper objects in them, and, for the user's own code,
class attributes, closures, default arguments and the globals that the code names.
"""

import argparse
import array
import copy
import functools
import operator
import pickle
import queue
import random
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from qpipe.worker.process import local

RANDOM_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_ATOMS = (type(None), int, float, complex, str, bytes, np.generic)
_PLAIN_OBJECTS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, queue.Queue)
_LIBRARIES = {"torch", "torchao", "timm", "torchvision", "transformers", "qpipe"}
"""These packages keep no model's state in classes or globals, and following their code would take long."""
_TABLES = ("_modules", "_parameters", "_buffers")
_ABSENT = object()

_Member = tuple[str, Any, Callable[[Any], None]]


@dataclass(slots=True)
class Variable:
    value: Any
    assign: Callable[[Any], None]
    parent: str
    """The variable of this name holds it."""
    contents: Any = None
    """The value held this when it was recorded: a copy of an array, a generator's state, or a container's length."""


class Snapshot:
    """Records a module's variables. Tensors with an id in `ignored` never change, and so are not copied."""

    def __init__(self, module: nn.Module, ignored: Container[int] = ()) -> None:
        self.variables: dict[str, Variable] = {}
        self._ignored = ignored
        self._packages = {_package(kind.__module__) for part in module.modules() for kind in type(part).__mro__}
        self._packages -= sys.stdlib_module_names | {"torch"}
        self._undo: list[Callable[[], object]] = []
        contents: dict[int, Any] = {id(module): None}
        pending = deque([("", member) for member in self._members("self", module)])
        while pending:
            parent, (name, value, assign) = pending.popleft()
            if isinstance(value, tuple):  # whose members are assigned through the variable that holds it
                pending += ((name, member) for member in _of_tuple(name, value, assign))
            elif not isinstance(value, _ATOMS) and id(value) not in contents:
                contents[id(value)] = self._recorded(value)
                pending += ((name, member) for member in self._members(name, value))
            self.variables[name] = Variable(value, assign, parent, contents.get(id(value)))

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def changes(self, later: "Snapshot") -> list[str]:
        """Names the variables that differ, or that only one of the two snapshots has."""
        before, after = self.variables, later.variables
        return [x for x in before | after if x not in before or x not in after or _differ(before[x], after[x])]

    def overwritten(self) -> set[int]:
        """Gives the ids of the tensors that have been written in place since the snapshot."""
        tensors = (x for x in self.variables.values() if isinstance(x.contents, Tensor))
        return {id(x.value) for x in tensors if not is_same(x.value, x.contents)}

    def _recorded(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            if id(value) in self._ignored or not _is_writable(value):
                return None
            saved = value.detach().clone() if isinstance(value, Tensor) else value.copy()
            self._undo.append(partial(_refill_array, value, saved))
            return saved
        if isinstance(value, (*RANDOM_GENERATORS, torch.Generator)) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(_rewind, value, copy.deepcopy(value)))
            return value.get_state() if isinstance(value, torch.Generator) else pickle.dumps(value)
        if isinstance(value, dict | set | list | deque | bytearray | array.array):
            self._undo.append(partial(_refill, value, _items(value)))
            return len(value) if isinstance(value, dict | list | deque) else _items(value)
        return None

    def _members(self, name: str, value: Any) -> Iterator[_Member]:
        if isinstance(value, dict):
            yield from ((f"{name}[{key!r}]", x, partial(value.__setitem__, key)) for key, x in dict.items(value))
        elif isinstance(value, list | deque):
            yield from ((f"{name}[{at}]", x, partial(value.__setitem__, at)) for at, x in enumerate(value))
        elif isinstance(value, FunctionType):
            yield from self._of_function(name, value)
        elif isinstance(value, MethodType | partial | staticmethod | classmethod | property):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            yield from ((f"{name}.{x}", getattr(value, x), _fixed) for x in parts if hasattr(type(value), x))
        elif isinstance(value, type) and self._is_own(value.__module__):
            yield from self._of_class(value)
        if isinstance(value, (nn.Module, *_PLAIN_OBJECTS)) or self._is_own(type(value).__module__, _LIBRARIES):
            yield from self._of_object(name, value)

    def _of_object(self, name: str, value: Any) -> Iterator[_Member]:
        if isinstance(value, type | Tensor):
            return
        own = getattr(value, "__dict__", {})
        tables = [own[x] for x in _TABLES if isinstance(own.get(x), dict)] if isinstance(value, nn.Module) else []
        if isinstance(value, LazyModuleMixin) and "_initialize_hook" in own:
            own, tables = {}, tables[:1]  # its first call gives it weights and another class, for good
        for table in (own, *tables):
            self._undo.append(partial(_refill, table, _items(table)))
            found = ((key, x) for key, x in table.items() if not (tables and key in _TABLES))
            yield from ((f"{name}.{key}", x, partial(table.__setitem__, key)) for key, x in found)
        for kind in (x for x in type(value).__mro__ if self._is_own(x.__module__)):
            slots = [key for key, x in vars(kind).items() if type(x).__name__ == "member_descriptor"]
            yield from (self._attribute(f"{name}.{key}", value, key) for key in slots)
            yield f"{kind.__module__}.{kind.__qualname__}", kind, _fixed

    def _of_class(self, kind: type) -> Iterator[_Member]:
        saved = dict(vars(kind))
        self._undo.append(partial(_restore_class, kind, saved))
        for key, x in saved.items():
            if not key.startswith("__") or key in ("__call__", "__getattr__", "__getitem__", "__next__"):
                yield f"{kind.__module__}.{kind.__qualname__}.{key}", x, partial(setattr, kind, key)

    def _of_function(self, name: str, function: FunctionType) -> Iterator[_Member]:
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield self._attribute(f"{name}.{key}", cell, "cell_contents")
        if not self._is_own(home := function.__globals__.get("__name__", "")):
            return
        yield from (self._attribute(f"{name}.{key}", function, key) for key in ("__defaults__", "__kwdefaults__"))
        self._undo.append(partial(_refill, vars(function), _items(vars(function))))
        yield from ((f"{name}.{key}", x, partial(setattr, function, key)) for key, x in vars(function).items())
        named = _names_in(function.__code__)
        modules = [x for key in named if isinstance(x := function.__globals__.get(key), ModuleType)]
        scopes = {home: function.__globals__} | {x.__name__: vars(x) for x in modules if self._is_own(x.__name__)}
        for prefix, scope in scopes.items():
            for key in (key for key in named if key in scope):
                self._undo.append(partial(scope.__setitem__, key, scope[key]))
                yield f"{prefix}.{key}", scope[key], partial(scope.__setitem__, key)

    def _attribute(self, name: str, owner: object, key: str) -> _Member:
        """Records a slot or a closure's cell, either of which may be empty."""
        try:
            value = getattr(owner, key)
        except (AttributeError, ValueError):
            return name, _ABSENT, _fixed
        self._undo.append(partial(object.__setattr__, owner, key, value))
        return name, value, partial(object.__setattr__, owner, key)

    def _is_own(self, module: str | None, libraries: Container[str] = ()) -> bool:
        """Tells whether code is the user's, or is from the same package as some of the model's layers."""
        if (package := _package(module)) in self._packages:
            return package not in _LIBRARIES or package in libraries
        return _is_local(module)


def is_same(one: Any, other: Any) -> bool:
    """Compares two arrays or two tensors exactly, with NaN equal to itself."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    is_equal = torch.equal(one, other) if isinstance(one, Tensor) else np.array_equal(one, other)
    return is_equal or bool(((one == other) | ((one != one) & (other != other))).all())


def _differ(old: Variable, new: Variable) -> bool:
    if type(old.value) is not type(new.value):
        return True
    if isinstance(old.contents, Tensor | np.ndarray) and new.contents is not None:
        return not is_same(old.contents, new.contents)
    if old.value is new.value:
        return not isinstance(old.value, Tensor | np.ndarray) and old.contents != new.contents
    return not isinstance(old.value, _ATOMS) or bool(old.value != new.value)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.cache
def _is_local(module: str | None) -> bool:
    return local.is_local(getattr(sys.modules.get(module or ""), "__file__", None) or "")


def _is_writable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta
    return bool(value.flags.writeable and not value.dtype.hasobject and not isinstance(value, np.memmap))


def _names_in(code: CodeType) -> list[str]:
    inner = (name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x))
    return list(dict.fromkeys((*code.co_names, *inner)))


def _of_tuple(name: str, whole: tuple[Any, ...], assign: Callable[[Any], None]) -> Iterator[_Member]:
    items = list(whole)

    def replace(at: int, item: Any) -> None:
        items[at] = item
        assign(getattr(whole, "_make", tuple)(items))

    return ((f"{name}[{at}]", x, partial(replace, at)) for at, x in enumerate(whole))


def _fixed(_: object) -> None:
    """Ignores an assignment to a variable that leads to others, but cannot be changed itself."""


def _items(container: Iterable[Any]) -> list[Any]:
    """Lists a container's items. For a dict, those are its keys and then its values."""
    return [*container, *dict.values(container)] if isinstance(container, dict) else list(container)


def _refill(container: Any, saved: list[Any]) -> None:
    if len(now := _items(container)) == len(saved) and all(map(operator.is_, now, saved)):
        return
    if isinstance(container, array.array):
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for key, value in zip(saved, saved[len(saved) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)


def _refill_array(value: Any, saved: Any) -> None:
    if is_same(value, saved):
        return
    if isinstance(value, Tensor) and value.shape != saved.shape:
        value.data = saved.clone()
    else:
        (value.data if isinstance(value, Tensor) else value)[...] = saved


def _rewind(generator: Any, saved: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved.bit_generator.state
    elif isinstance(generator, random.Random):
        generator.setstate(saved.getstate())
    else:
        generator.set_state(saved.get_state())


def _restore_class(kind: type, saved: dict[str, Any]) -> None:
    for key in vars(kind).keys() - saved.keys():
        if not key.startswith("__"):
            delattr(kind, key)
    for key, value in saved.items():
        if vars(kind).get(key, _ABSENT) is not value:
            setattr(kind, key, value)
