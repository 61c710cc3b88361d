"""Walks the graph of an ONNX file, and runs that file on onnxruntime."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper
from torch import Tensor

from qpipe.errors import UsageError
from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend.imported.codes import ACTIVATION_TYPES, Scales
from qpipe.worker.frontend.imported.tracing import SOURCE, FileInput, Traced, Tracer, Value, tensor_of
from qpipe.worker.frontend.onnx import arithmetic, movement, neural, quantized, recurrent, table  # noqa: F401
from qpipe.worker.ir.decompositions import Refused

RUNTIME, ROUNDS_TWICE = "onnxruntime", False
KINDS = (*table.OPERATORS, *quantized.KINDS, "Constant", "If")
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
    tracer.declare(_inputs(model.graph, [_input(x) for x in model.graph.input if x.name not in stored]), spec.inputs)
    _walk(model.graph, tracer, opset)
    return tracer.finish([x.name for x in model.graph.output], spec.until)


def whole(file: Path) -> bytes:
    """Gives the file with its external data in it."""
    data: bytes = _loaded(file).SerializeToString()
    return data


def started(data: bytes, outputs: Sequence[str]) -> Callable[[Mapping[str, Any]], list[Any]]:
    """Gives a function for each call of one sequence."""
    import onnxruntime

    model, options = onnx.load_model_from_string(data), onnxruntime.SessionOptions()
    known = {x.name for x in model.graph.output}
    model.graph.output.extend(helper.make_empty_tensor_value_info(x) for x in outputs if x not in known)
    model.ir_version = min(model.ir_version, _NEWEST_FOR_THE_RUNTIME)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Under AVX2 its integer kernels saturate, unless an optimization turns their weights into unsigned ones.
    has_kernels = any(_kind(node) in quantized.IN_FLOAT for node in model.graph.node)
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if has_kernels else levels.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    dtypes = {x.name: x.dtype for x in map(_input, model.graph.input)}
    return lambda given: session.run(list(outputs), {name: np.asarray(x, dtypes[name]) for name, x in given.items()})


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


def _inputs(graph: onnx.GraphProto, inputs: list[FileInput]) -> list[FileInput]:
    """Gives an input of codes the scale with which it is read."""
    constants, found = Tracer(""), dict[str, Scales]()
    dtypes = {x.name: x.dtype for x in inputs if x.dtype in ACTIVATION_TYPES}
    for node in (node for node in graph.node if _kind(node) in quantized.KINDS and dtypes.keys() & node.input):
        constants.values |= _initializers(x for x in graph.initializer if x.name in node.input)
        with suppress(Refused, UsageError):  # the walk will say why
            found |= quantized.first_scales(_kind(node), node.input, constants, dtypes)
    return [replace(x, scales=found.get(x.name)) for x in inputs]


def _initializers(tensors: Iterable[onnx.TensorProto]) -> dict[str, Value]:
    return {x.name: tensor_of(numpy_helper.to_array(x)) for x in tensors}


def _kind(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _walk(graph: onnx.GraphProto, tracer: Tracer, opset: int) -> None:
    tracer.values |= _initializers(graph.initializer)
    for node in graph.node:
        kind = _kind(node)
        attributes = {x.name: _attribute(helper.get_attribute_value(x)) for x in node.attribute}
        if kind == "Constant":
            ((name, value),) = attributes.items()
            tracer.values[node.output[0]] = tensor_of(np.asarray(value, np.float32 if "float" in name else None))
        elif kind in quantized.KINDS:
            quantized.add(kind, node.input, node.output[0], attributes, tracer, opset)
        elif kind == "If":
            _branch(node, attributes, tracer, opset)
        else:
            own = table.OPERATORS.get(kind)
            function = own and table.bound(own, attributes, opset=opset, outputs=len(node.output))
            coded = [tracer.scales[x] for x in node.input if tracer.codes(x) and kind not in ("Shape", "Size")]
            if coded and (kind not in quantized.KEEP_CODES or any(x.codes != coded[0].codes for x in coded)):
                kind, function = f"{kind} of codes", None
            tracer.apply(kind, function, node.input, node.output, coded[:1] * len(node.output))


def _branch(node: onnx.NodeProto, attributes: dict[str, Any], tracer: Tracer, opset: int) -> None:
    if isinstance(condition := tracer.value(node.input[0]), Tensor):
        _walk(taken := attributes["then_branch" if condition else "else_branch"], tracer, opset)
        for name, x in zip(node.output, taken.output, strict=True):
            tracer.alias(name, x.name, is_real=not tracer.codes(x.name))
    else:
        tracer.refuse_condition("If", condition, node.output)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_attribute, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
