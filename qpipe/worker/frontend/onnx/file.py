"""Walks the graph of an ONNX file, and runs that file on onnxruntime."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper
from torch import Tensor

from qpipe.errors import UsageError
from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend.imported.tracing import QUANTIZED, SOURCE, FileInput, Missing, Traced, Tracer, tensor_of
from qpipe.worker.frontend.onnx import arithmetic, movement, neural, recurrent, table  # noqa: F401 (they fill the table)

RUNTIME = "onnxruntime"
KINDS = (*table.OPERATORS, "Constant", "If")
_OLDEST = 7
_NEWEST_FOR_THE_RUNTIME = 11
"""It refuses a later version of the container, although nothing that qpipe reads has changed since."""


def read(file: Path, spec: ModelSpec) -> Traced:
    model, tracer = _loaded(file), Tracer(file.name)
    opset = next(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
    if opset < _OLDEST:
        hint = "convert it with onnx.version_converter"
        raise UsageError(f"{file.name} has opset {opset}, and qpipe reads {_OLDEST} and later", hint=hint, key=SOURCE)
    stored = {x.name for x in model.graph.initializer}
    tracer.declare([_input(x) for x in model.graph.input if x.name not in stored], spec.inputs)
    _walk(model.graph, tracer, opset)
    return tracer.finish([x.name for x in model.graph.output], spec.until)


def run(file: Path, traced: Traced, calls: Iterable[Sequence[Tensor]]) -> list[list[Any]]:
    import onnxruntime

    model, options = _loaded(file), onnxruntime.SessionOptions()
    known = {x.name for x in model.graph.output}
    model.graph.output.extend(helper.make_empty_tensor_value_info(x) for x in traced.outputs if x not in known)
    model.ir_version = min(model.ir_version, _NEWEST_FOR_THE_RUNTIME)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    dtypes = {x.name: x.dtype for x in map(_input, model.graph.input)}
    each = (traced.fixed | dict(zip(traced.inputs, inputs, strict=True)) for inputs in calls)
    return [
        session.run(traced.outputs, {name: x.numpy().astype(dtypes[name]) for name, x in own.items()}) for own in each
    ]


def _loaded(file: Path) -> onnx.ModelProto:
    model = onnx.load_model_from_string(file.read_bytes())
    try:
        # It takes only regular files within the folder.
        external_data_helper.load_external_data_for_model(model, str(file.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        message = f"{file.name} keeps weights in a file that cannot be read: {error}"
        raise UsageError(message[:400], hint="put that file into the model's own folder", key=SOURCE) from None
    return model


def _input(info: onnx.ValueInfoProto) -> FileInput:
    if not info.type.HasField("tensor_type"):
        return FileInput(info.name, None, "no tensor")
    tensor = info.type.tensor_type
    shape = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?" for x in tensor.shape.dim
    ]
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)).name
    return FileInput(info.name, shape if tensor.HasField("shape") else None, dtype)


def _walk(graph: onnx.GraphProto, tracer: Tracer, opset: int) -> None:
    tracer.values |= {x.name: tensor_of(numpy_helper.to_array(x)) for x in graph.initializer}
    for node in graph.node:
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        attributes = {x.name: _attribute(helper.get_attribute_value(x)) for x in node.attribute}
        if kind == "Constant":
            ((name, value),) = attributes.items()
            tracer.values[node.output[0]] = tensor_of(np.asarray(value, np.float32 if "float" in name else None))
        elif re.search("QuantizeLinear|DequantizeLinear|QLinear|Integer$", kind):
            tracer.apply(QUANTIZED, None, node.input, node.output)
        elif kind == "If":
            _branch(node, attributes, tracer, opset)
        else:
            own = table.OPERATORS.get(kind)
            function = own and table.bound(own, attributes, opset=opset, outputs=len(node.output))
            tracer.apply(kind, function, node.input, node.output)


def _branch(node: onnx.NodeProto, attributes: dict[str, Any], tracer: Tracer, opset: int) -> None:
    if isinstance(condition := tracer.value(node.input[0]), Tensor):
        _walk(taken := attributes["then_branch" if condition else "else_branch"], tracer, opset)
        tracer.values |= {name: tracer.value(x.name) for name, x in zip(node.output, taken.output, strict=True)}
    elif isinstance(condition, Missing):
        tracer.values |= dict.fromkeys(node.output, condition)
    else:
        why = "its condition is computed at run time; if an input decides it, give that a `value` under model.inputs"
        tracer.apply(f'If (in "{node.output[0]}", {why})', None, [], node.output)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_attribute, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
