"""Reads the tables of a TFLite file, through the classes that Vela has for its schema."""

import importlib
import inspect
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.BuiltinOptions import BuiltinOptions
from ethosu.vela.tflite.Model import Model
from ethosu.vela.tflite.TensorType import TensorType
from numpy.typing import NDArray

_OPERATORS, _OPTIONS, _TYPES = (
    {code: name for name, code in vars(table).items() if isinstance(code, int)}
    for table in (BuiltinOperator, BuiltinOptions, TensorType)
)
_NO_FIELD = re.compile(r"Init|GetRootAs.*|.*(BufferHasIdentifier|Length|IsNone)")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: list[int]
    open_axes: list[int]
    dtype: str
    data: NDArray[Any] | None
    scales: NDArray[Any]
    """There is none if it is not quantized."""
    zero_points: NDArray[Any]
    axis: int
    is_variable: bool


@dataclass(frozen=True)
class StoredOperator:
    kind: str
    inputs: list[int]
    """An input that is left out is -1."""
    outputs: list[int]
    options: dict[str, Any]


@dataclass(frozen=True)
class Subgraph:
    tensors: list[StoredTensor]
    operators: list[StoredOperator]
    inputs: list[int]
    outputs: list[int]


def subgraphs(data: bytes) -> list[Subgraph]:
    """The first is the model. Any exception means that the file is damaged."""
    model = Model.GetRootAs(data, 0)
    return [
        Subgraph(
            [_tensor(model, x, data) for x in _tables(graph, "Tensors")],
            [_operator(model, x) for x in _tables(graph, "Operators")],
            *(_vector(graph, side).tolist() for side in ("Inputs", "Outputs")),
        )
        for graph in _tables(model, "Subgraphs")
    ]


def _tables(table: Any, field: str) -> list[Any]:
    return list(map(getattr(table, field), range(getattr(table, f"{field}Length")())))


def _vector(table: Any, field: str) -> NDArray[Any]:
    return np.asarray(getattr(table, f"{field}AsNumpy")() if table and getattr(table, f"{field}Length")() else [])


def _tensor(model: Any, tensor: Any, file: bytes) -> StoredTensor:
    if tensor.Buffer() >= max(model.BuffersLength(), 1) or tensor.Sparsity():
        raise ValueError("a tensor is sparse" if tensor.Sparsity() else "a tensor has no buffer")
    shape, dtype, quantization = _vector(tensor, "Shape").tolist(), _TYPES[tensor.Type()].lower(), tensor.Quantization()
    buffer = model.Buffers(tensor.Buffer())
    data = file[buffer.Offset() :][: buffer.Size()] if buffer.Offset() > 1 else _vector(buffer, "Data").tobytes()
    return StoredTensor(
        name=(tensor.Name() or b"").decode(errors="replace"),
        shape=shape,
        open_axes=np.flatnonzero(_vector(tensor, "ShapeSignature") < 0).tolist(),
        dtype=dtype,
        data=np.frombuffer(data, dtype).reshape(shape) if data or 0 in shape else None,
        scales=_vector(quantization, "Scale"),
        zero_points=_vector(quantization, "ZeroPoint"),
        axis=quantization.QuantizedDimension() if quantization else 0,
        is_variable=bool(tensor.IsVariable()),
    )


def _operator(model: Any, operator: Any) -> StoredOperator:
    if operator.OpcodeIndex() >= model.OperatorCodesLength():
        raise ValueError("an operator has no code")
    code = model.OperatorCodes(operator.OpcodeIndex())
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    kind = _OPERATORS.get(number, f"the operator {number}")
    kind = (code.CustomCode() or b"").decode(errors="replace") + " (custom)" if kind == "CUSTOM" else kind
    inputs, outputs = (_vector(operator, side).tolist() for side in ("Inputs", "Outputs"))
    return StoredOperator(kind, inputs, outputs, _options(operator))


def _options(operator: Any) -> dict[str, Any]:
    if not (stored := operator.BuiltinOptions()) or not operator.BuiltinOptionsType():
        return {}
    name = _OPTIONS[operator.BuiltinOptionsType()]
    (options := getattr(importlib.import_module(f"ethosu.vela.tflite.{name}"), name)()).Init(stored.Bytes, stored.Pos)
    found = {}
    for field, reader in inspect.getmembers(options, inspect.ismethod):
        if not (_NO_FIELD.fullmatch(field) or inspect.signature(reader).parameters):
            stem = field.removesuffix("AsNumpy")
            found[re.sub(r"(?<!^)(?=[A-Z])", "_", stem).lower()] = (
                reader() if stem == field else _vector(options, stem).tolist()
            )
    return found
