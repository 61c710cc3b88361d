"""Speeds up loading a saved graph, which most steps start with."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Union

import torch
from torch._export.serde import schema, union
from torch._export.serde import serialize as serde
from torch._subclasses.fake_tensor import FakeTensor

from qpipe.worker.toolchain.patching import replaces

_Reader = Callable[[Any], Any]


@replaces("torch/_export/serde/serialize.py", "torch/_export/serde/union.py", digest="9f477cfdd039")
def read_schema_once() -> None:
    """Builds one reader for each type of the schema, where torch inspects the type again for every node and number."""
    vars(serde).update(_dict_to_dataclass=lambda kind, data: _reader(kind)(data))


@functools.cache
def _reader(kind: Any) -> _Reader:
    """Returns a function that converts JSON to a type of the schema."""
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
    unset = dict.fromkeys(field.name for field in dataclasses.fields(kind))
    field = functools.cache(lambda name: _reader(hints[name]))  # lazily, since a graph may contain graphs

    def record(data: dict[str, Any]) -> Any:
        return kind(**{name: field(name)(value) for name, value in data.items() if name in unset})

    def one_of(data: dict[str, Any]) -> Any:
        ((name, value),) = data.items()
        made = object.__new__(kind)
        vars(made).update(unset | {name: field(name)(value)}, _type=union._UnionTag.create(name, kind))
        return made

    return one_of if issubclass(kind, union._Union) else record


@replaces("torch/_export/serde/serialize.py", digest="3bb8f79ed6b2")
def load_values_directly() -> None:
    """Makes each node's fake tensor without going through the fake mode's dispatcher."""
    deserializer: Any = serde.GraphModuleDeserializer
    through_the_dispatcher = deserializer.deserialize_tensor_meta

    def value(self: Any, stored: Any) -> Any:
        sizes, strides = ([self.deserialize_sym_int(x) for x in axes] for axes in (stored.sizes, stored.strides))
        if stored.device.type != "cpu" or not all(type(x) is int for x in (*sizes, *strides)):
            return through_the_dispatcher(self, stored)
        empty = torch.empty_strided(sizes, strides, dtype=serde._SERIALIZE_TO_TORCH_DTYPE[stored.dtype], device="meta")
        return FakeTensor(self.fake_tensor_mode, empty.requires_grad_(stored.requires_grad), torch.device("cpu"))

    deserializer.deserialize_tensor_meta = value
