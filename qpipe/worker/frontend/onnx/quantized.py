"""Reads ONNX's quantized operators, in QDQ and in QLinear form. A tensor of codes stands for its real values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from qpipe.worker.frontend.imported.codes import Scales
from qpipe.worker.frontend.imported.operands import require
from qpipe.worker.frontend.imported.tracing import Missing, Tracer, tensor_of
from qpipe.worker.frontend.onnx import table
from qpipe.worker.ir.decompositions import Refused

_VENDOR = "com.microsoft."
IN_FLOAT = {
    "QLinearConv": "Conv",
    "QLinearMatMul": "MatMul",
    f"{_VENDOR}QGemm": "Gemm",
    **{
        f"{_VENDOR}QLinear{kind}": kind
        for kind in ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")
    },
}
_CONVERSIONS = [vendor + kind for vendor in ("", _VENDOR) for kind in ("QuantizeLinear", "DequantizeLinear")]
KINDS = (*_CONVERSIONS, *IN_FLOAT)
KEEP_CODES = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
"""These do the same to real values as to codes."""


def first_scales(kind: str, inputs: Sequence[str], tracer: Tracer, dtypes: Mapping[str, str]) -> dict[str, Scales]:
    """Gives the encodings in which an operator reads some of the file's inputs."""
    triples = [] if kind.endswith("QuantizeLinear") else _operands(kind, inputs)[0]
    return {x[0]: _scales(tracer, x[1:], dtypes[x[0]]) for x in triples if x[0] in dtypes}


def add(kind: str, inputs: Sequence[str], output: str, attributes: dict[str, Any], tracer: Tracer, opset: int) -> None:
    try:
        require(block_size=not attributes.pop("block_size", 0), channels_last=not attributes.pop("channels_last", 0))
        if kind.endswith("QuantizeLinear"):
            _quantize(inputs, output, attributes, tracer)
        else:
            _on_codes(kind, inputs, output, attributes, tracer, opset)
    except Refused as refusal:
        tracer.apply(f'{kind} (in "{output}", {refusal})', None, inputs[:1], [output])


def _quantize(inputs: Sequence[str], output: str, attributes: dict[str, Any], tracer: Tracer) -> None:
    dtype = helper.tensor_dtype_to_np_dtype(attributes.get("output_dtype") or TensorProto.UINT8)
    scales = _scales(tracer, inputs[1:], np.dtype(dtype).name)
    if isinstance(weights := tracer.value(inputs[0]), Tensor):  # as training leaves them
        tracer.values[output] = tensor_of(scales.encoded(weights.numpy(), attributes.get("axis", 1)))
    else:
        tracer.apply("QuantizeLinear", _unchanged, inputs[:1], [output], [scales])


def _on_codes(
    kind: str, inputs: Sequence[str], output: str, attributes: dict[str, Any], tracer: Tracer, opset: int
) -> None:
    triples, wanted, bias = _operands(kind, inputs)
    axis = {"QLinearConv": 0, "QLinearMatMul": -1}.get(kind, attributes.get("axis", 1) - attributes.get("transB", 0))
    reals = [_real(tracer, triple, axis, f"{output}/{at}") for at, triple in enumerate(triples)]
    if kind in _CONVERSIONS:
        tracer.alias(output, reals[0], is_real=True)
        return
    if bias:
        reals.append(_bias(tracer, bias, reals, f"{output}/bias"))
    opset, dtype = (
        attributes.pop("opset", opset),
        tracer.scales[reals[0]].dtype if reals[0] in tracer.scales else "uint8",
    )
    function = table.bound(table.OPERATORS[IN_FLOAT[kind]], attributes, opset=opset)
    tracer.apply(kind, function, reals, [output], [_scales(tracer, wanted, dtype)] if any(wanted) else [])


def _unchanged(x: Tensor) -> Tensor:
    require(**{"input of integers": x.is_floating_point()})
    return x


def _operands(kind: str, inputs: Sequence[str]) -> tuple[list[list[str]], list[str], str]:
    """Gives the names of each operand's codes, scale and zero point, those of the result's last two, and the bias's."""
    names = [*inputs, *[""] * 9]
    if kind.endswith("QLinearConcat"):
        return [names[at : at + 3] for at in range(2, len(inputs), 3)], names[:2], ""
    count = 2 if IN_FLOAT.get(kind) in ("Add", "Conv", "Gemm", "MatMul", "Mul") else 1
    triples, rest = [names[3 * at : 3 * at + 3] for at in range(count)], names[3 * count :]
    return (triples, rest[1:3], rest[0]) if kind.endswith("QGemm") else (triples, rest[:2], rest[2])


def _scales(tracer: Tracer, names: Sequence[str], dtype: str) -> Scales:
    scale, zero_point = (tracer.value(name) if name else None for name in (*names, "")[:2])
    if isinstance(zero_point, Missing):
        raise Refused(f"{zero_point.reasons[0]} are not supported")
    if not isinstance(scale, Tensor) or not isinstance(zero_point, Tensor | None):
        raise Refused("its scale or its zero point is computed at run time")
    require(**{"scale of several axes": scale.squeeze().dim() <= 1, "type": "int" in dtype and "4" not in dtype})
    zero_points = np.zeros(1, dtype) if zero_point is None else zero_point.numpy().ravel()
    return Scales(zero_points.dtype.name, scale.numpy().ravel(), zero_points)


def _real(tracer: Tracer, triple: Sequence[str], axis: int, spare: str) -> str:
    """Gives the name of an operand's real values."""
    name, value, held = triple[0], tracer.value(triple[0]), tracer.scales.get(triple[0])
    if isinstance(value, Missing):
        return name
    if held:
        require(**{"change of scale": _scales(tracer, triple[1:], held.dtype).codes == held.codes})
        return name
    if not isinstance(value, Tensor):
        raise Refused("its input of plain integers is not supported")
    scales = _scales(tracer, triple[1:], value.numpy().dtype.name)
    tracer.values[spare], tracer.scales[spare] = tensor_of(scales.decoded(value.numpy(), axis)), scales
    return spare


def _bias(tracer: Tracer, name: str, operands: Sequence[str], spare: str) -> str:
    if not all(x in tracer.scales for x in operands):  # which are missing, then
        return name
    if not isinstance(value := tracer.value(name), Tensor):
        raise Refused("its bias is computed at run time")
    first, second = (tracer.scales[x].scales for x in operands)
    tracer.values[spare] = (value.double() * torch.tensor(first * np.float64(second))).float()
    return spare
