"""A speed-up: save and load the same files, which each step does with its graph."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Union

import torch
from torch._export.serde import schema, union
from torch._export.serde import serialize as serde
from torch._subclasses.fake_tensor import FakeTensor

_Reader = Callable[[Any], Any]


def save_and_load_quickly() -> None:
    module: Any = serde
    module.canonicalize = lambda *_: None  # saving only tries whether that can be done, on a deep copy
    module._dict_to_dataclass = lambda kind, data: _reader(kind)(data)
    module._dataclass_to_dict = _writer(serde._dataclass_to_dict)
    union._Union.create = classmethod(_one_of)  # type: ignore[method-assign, assignment]
    _make_values_directly(module.GraphModuleDeserializer)


@functools.cache
def _reader(kind: Any) -> _Reader:
    """From JSON to a type of the schema. Torch studies the type anew for every node and number."""
    kind = serde._resolve_schema_cls(kind)
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _reader(parts[0])
    if origin in (Union, UnionType):
        given = _reader(parts[0])
        return lambda data: None if data is None else given(data)
    if origin is list:
        item = _reader(parts[0])
        return lambda data: list(map(item, data))
    if origin is dict:
        item = _reader(parts[1])
        return lambda data: {key: item(value) for key, value in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _record_reader(kind)
    return float if kind is float else lambda data: data


def _record_reader(kind: Any) -> _Reader:
    hints = typing.get_type_hints(kind, vars(schema))
    unset = _unset(kind)
    field = functools.cache(lambda name: _reader(hints[name]))  # not yet, since a graph may hold graphs

    def record(data: dict[str, Any]) -> Any:
        return kind(**{name: field(name)(value) for name, value in data.items() if name in unset})

    def one_of(data: dict[str, Any]) -> Any:
        ((name, value),) = data.items()
        return _one_of(kind, **{name: field(name)(value)})

    return one_of if issubclass(kind, union._Union) else record


@functools.cache
def _unset(kind: Any) -> dict[str, None]:
    return dict.fromkeys(field.name for field in dataclasses.fields(kind))


def _one_of(kind: Any, /, **given: object) -> Any:
    (name,), made = given, object.__new__(kind)
    vars(made).update(_unset(kind), _type=union._UnionTag.create(name, kind), **given)
    return made


def _writer(anything: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """From a type of the schema to JSON, with the commonest kinds first."""

    def written(value: Any) -> Any:
        if (kind := type(value)) in (str, int, bool, NoneType):
            return value
        if kind is list:
            return list(map(written, value))
        if issubclass(kind, union._Union):
            fields = vars(value)
            return {fields["_type"]: written(fields[str(fields["_type"])])}
        if dataclasses.is_dataclass(kind):
            return {name: written(getattr(value, name)) for name in _unset(kind)}
        return anything(value)

    return written


def _make_values_directly(deserializer: Any) -> None:
    through_the_dispatcher = deserializer.deserialize_tensor_meta

    def value(self: Any, stored: Any) -> Any:
        sizes, strides = ([self.deserialize_sym_int(x) for x in axes] for axes in (stored.sizes, stored.strides))
        if stored.device.type != "cpu" or not all(type(x) is int for x in (*sizes, *strides)):
            return through_the_dispatcher(self, stored)
        empty = torch.empty_strided(sizes, strides, dtype=serde._SERIALIZE_TO_TORCH_DTYPE[stored.dtype], device="meta")
        return FakeTensor(self.fake_tensor_mode, empty.requires_grad_(stored.requires_grad), torch.device("cpu"))

    deserializer.deserialize_tensor_meta = value
