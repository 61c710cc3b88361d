"""Reads ONNX and TFLite files in this process, and writes small ones."""

from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import pytest

from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend import files
from qpipe.worker.frontend.imported import codes
from qpipe.worker.ir import eager


def load(file, **keys):
    return files.load(ModelSpec.model_validate({"source": str(Path(file).absolute()), **keys}))


def results(imported, *calls):
    """Runs the graph on arrays as the file has them, and gives such arrays."""
    ports = imported.traced.ports
    given = [list(map(codes.decoded, call, ports.inputs.values())) for call in calls]
    return [_as_stored(own, ports) for own in eager.run(imported.traced.module, given)]


def on_the_runtime(imported, *calls):
    ports = imported.traced.ports
    given = [tuple(map(codes.decoded, call, ports.inputs.values())) for call in calls]
    return [_as_stored(own, ports) for own in files.on_the_runtime(imported.runtime, imported.whole(), given)]


def _as_stored(outputs, ports):
    return [codes.encoded(x, own) for x, (_, own) in zip(outputs, ports.outputs, strict=True)]


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def onnx_file(graph, file="model.onnx", opset=17, **weights):
    """Writes a graph from ONNX's text form."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "acme": 1]> g {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    onnx.save(model, file)
    return Path(file).absolute()


def onnx_classifier():
    """Keeps its channels last, as a file from TensorFlow does."""
    return onnx_file(
        """(float[1, 8, 8, 3] picture) => (float[1, 5] scores) {
        first = Transpose<perm=[0, 3, 1, 2]>(picture)
        sums = Conv<pads=[1, 1, 1, 1]>(first, kernel)
        last = Transpose<perm=[0, 2, 3, 1]>(sums)
        shifted = Add(last, bias)
        features = Relu(shifted)
        again = Transpose<perm=[0, 3, 1, 2]>(features)
        pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(again)
        means = GlobalAveragePool(pooled)
        batch = Shape<end=1>(means)
        rest = Constant<value_ints=[-1]>()
        shape = Concat<axis=0>(batch, rest)
        flat = Reshape(means, shape)
        scores = Gemm<alpha=0.5>(flat, head) }""",
        kernel=normal(4, 3, 3, 3),
        bias=normal(4),
        head=normal(4, 5),
    )


def tflite_classifier():
    t, window = Tflite(), {"strideH": 1, "strideW": 1, "fusedActivationFunction": 1}
    x = t("CONV_2D", t.input(1, 8, 8, 3), normal(4, 3, 3, 3), normal(4), options="Conv2D", **window)
    y = t("DEPTHWISE_CONV_2D", x, normal(1, 3, 3, 4), normal(4), options="DepthwiseConv2D", depthMultiplier=1, **window)
    means = t("MEAN", t("ADD", x, y, options="Add"), [1, 2], options="Reducer")
    return t.save(t("FULLY_CONNECTED", means, normal(5, 4), normal(5), options="FullyConnected"))


class Tflite:
    """Writes a file. An operator's input is a tensor's number, or an array for a constant."""

    def __init__(self):
        self.schema = schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
        self.model = schema.ModelT()
        self.model.version, self.model.buffers, self.model.operatorCodes, self.model.subgraphs = (
            3,
            [schema.BufferT()],
            [],
            [],
        )
        self.begin()

    def begin(self):
        """Starts another subgraph."""
        self.graph = graph = self.schema.SubGraphT()
        graph.tensors, graph.operators, graph.inputs, graph.outputs = [], [], [], []
        self.model.subgraphs.append(graph)

    def tensor(self, shape=(), dtype="float32", data=None, **fields):
        tensor = self.schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(self.schema.TensorType, dtype.upper())
        vars(tensor).update(fields)
        if data is not None:
            self.model.buffers.append(buffer := self.schema.BufferT())
            buffer.data, tensor.buffer = np.frombuffer(data.tobytes(), np.uint8), len(self.model.buffers) - 1
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def coded(self, scales, zero_point=0, dtype="int8", axis=0):
        """Gives the fields of a quantized tensor."""
        parameters = self.schema.QuantizationParametersT()
        parameters.scale, parameters.quantizedDimension = np.float32(np.ravel(scales)), axis
        parameters.zeroPoint = np.full(len(parameters.scale), zero_point, np.int64)
        return {"dtype": dtype, "quantization": parameters}

    def input(self, *shape, **fields):
        self.graph.inputs.append(number := self.tensor(shape, **fields))
        return number

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype({"f": "float32", "i": "int32"}[array.dtype.kind])
        return self.tensor(array.shape, array.dtype.name, array)

    def __call__(self, kind, *inputs, results=("float32",), options=None, **fields):
        code, operator = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = getattr(self.schema.BuiltinOperator, kind)
        code.version = 2 if kind == "BROADCAST_TO" else 1
        code.deprecatedBuiltinCode, operator.opcodeIndex = min(code.builtinCode, 127), len(self.model.operatorCodes)
        operator.inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        operator.outputs = [self.tensor(**x) if isinstance(x, dict) else self.tensor(dtype=x) for x in results]
        if options:
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(self.schema, f"{options}OptionsT")()
            assert fields.keys() <= vars(operator.builtinOptions).keys()
            vars(operator.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return operator.outputs[0] if len(results) == 1 else operator.outputs

    def save(self, outputs, file="model.tflite"):
        self.model.subgraphs[0].outputs = list(np.ravel(outputs))
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        Path(file).write_bytes(builder.Output())
        return Path(file).absolute()
