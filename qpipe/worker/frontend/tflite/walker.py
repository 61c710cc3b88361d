"""Hands the operators of a TFLite file to a tracer, with the variables and the subgraphs that they use."""

import dataclasses
import functools
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qpipe import limits
from qpipe.errors import UsageError
from qpipe.worker.frontend.imported.codes import Scales
from qpipe.worker.frontend.imported.tracing import SOURCE, Missing, Tracer, tensor_of
from qpipe.worker.frontend.tflite import neural, recurrent
from qpipe.worker.frontend.tflite.operators import OPERATORS
from qpipe.worker.frontend.tflite.schema import StoredOperator, StoredTensor, Subgraph

_VALID = 1
_STATEFUL = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")
_BIASES = {"CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "FULLY_CONNECTED": 2, "TRANSPOSE_CONV": 3}
"""The bias is at this place among the inputs."""
_CONTROL_FLOW = ("IF", "WHILE")
KINDS = (*OPERATORS, *_STATEFUL, *_CONTROL_FLOW)


def names_of(graph: Subgraph, prefix: str = "") -> list[str]:
    """Makes the names distinct, since a file's may be empty or repeat."""
    found: dict[str, None] = {}
    for at, tensor in enumerate(graph.tensors):
        name = prefix + (tensor.name or "tensor")
        found[f"{name}_{at}" if name in found or not tensor.name else name] = None
    return list(found)


def scales_of(tensor: StoredTensor) -> Scales | None:
    is_coded = tensor.scales.size and tensor.dtype.startswith(("int", "uint"))
    return Scales(tensor.dtype, tensor.scales, tensor.zero_points) if is_coded else None


def _symmetric(scales: Any) -> Scales:
    return Scales("int8", np.asarray(scales), np.zeros(1))


class Walker:
    def __init__(self, subgraphs: list[Subgraph], tracer: Tracer) -> None:
        self._graphs, self._tracer = subgraphs, tracer
        self._handles: dict[str, str] = {}
        """This has the variable that each handle stands for. Its name there is that of its initial value or buffer."""
        self._is_initializing, self._calls = False, 0

    def walk(self, graph: Subgraph, names: list[str]) -> None:
        tracer = self._tracer
        for name, tensor in zip(names, graph.tensors, strict=True):
            scales = scales_of(tensor)
            if tensor.is_variable and name not in tracer.values:
                limits.require_tensors([tensor.shape], "the variables", SOURCE)
                tracer.values[name] = tracer.state(torch.zeros(tensor.shape))
            elif tensor.data is not None and name not in tracer.values:
                tracer.values[name] = tensor_of(scales.decoded(tensor.data, tensor.axis) if scales else tensor.data)
            if scales:
                tracer.scales[name] = scales
        for operator in graph.operators:
            inputs, outputs = (
                ["" if at == -1 else names[at] for at in side] for side in (operator.inputs, operator.outputs)
            )
            if operator.kind in _STATEFUL:
                self._on_state(operator, inputs, outputs)
            elif operator.kind in _CONTROL_FLOW:
                self._fold(operator, inputs, outputs)
            else:
                self._scale_bias(operator, inputs, graph)
                self._compute(operator, inputs, outputs, graph.tensors[operator.outputs[0]])

    def _scale_bias(self, operator: StoredOperator, inputs: list[str], graph: Subgraph) -> None:
        """An integer kernel adds its bias to its sums as it is, whatever scale the file gives it."""
        tracer, at = self._tracer, _BIASES.get(operator.kind, len(inputs))
        if any(inputs[at : at + 1]) and (codes := tracer.codes(inputs[0 if at == 2 else 2])):
            weights, bias = tracer.scales.get(inputs[1]), graph.tensors[operator.inputs[at]].data
            if weights and bias is not None and bias.dtype.kind == "i":
                tracer.values[inputs[at]] = tensor_of(bias * np.float64(weights.scales) * codes.scale)

    def _compute(self, operator: StoredOperator, inputs: list[str], outputs: list[str], result: StoredTensor) -> None:
        tracer, kind, function = self._tracer, operator.kind, OPERATORS.get(operator.kind)
        given: dict[str, Any] = operator.options | {"result": result, "encodings": list(map(tracer.codes, inputs))}
        if (codes := tracer.codes(inputs[0])) and kind == "CAST":
            kind, function = "CAST of codes", None
        elif kind == "QUANTIZE" and result.dtype == "int32":  # no operator takes such codes, so they are an output
            function = neural.wide_codes
            del tracer.scales[outputs[0]]
        elif kind == "AVERAGE_POOL_2D" and codes and codes.dtype == "uint8" and given["padding"] == _VALID:
            function, given["step"] = neural.unsigned_average_pool, codes.scale
            tracer.weights(outputs[0], _symmetric([1 / (127 * given["filter_height"] * given["filter_width"])]))
        elif codes and (kind == "FULLY_CONNECTED" or (kind.endswith("CONV_2D") and codes.dtype == "uint8")):
            if weights := tracer.codes(inputs[1]):  # these kernels multiply the two scales in single precision
                scale = float(np.float32(codes.scale * weights.scale)) / codes.scale
                tracer.weights(outputs[0], dataclasses.replace(tracer.scales[inputs[1]], scales=np.array([scale])))
        elif kind == "UNIDIRECTIONAL_SEQUENCE_LSTM" and codes:
            for gates in (inputs[1:5], inputs[5:9]) if inputs[1] else ():  # each side's four become one layer
                scales = [np.resize(tracer.scales[x].scales, len(np.asarray(tracer.value(x)))) for x in gates]
                tracer.weights(outputs[0], _symmetric(np.concatenate(scales)))
        elif kind == "SVDF" and codes:
            tracer.weights(outputs[0], _symmetric(recurrent.HIGH_BYTE * tracer.scales[inputs[2]].scales))
            tracer.weights(outputs[0], _symmetric(tracer.scales[inputs[2]].scales))
        if function:
            wanted = inspect.signature(function).parameters
            function = functools.partial(function, **{name: x for name, x in given.items() if name in wanted})
        tracer.apply(kind, function, inputs, outputs, list(map(tracer.scales.get, outputs)))

    def _fold(self, operator: StoredOperator, inputs: list[str], outputs: list[str]) -> None:
        """Takes one branch, or unrolls a loop. The condition has to be constant, as that of a counter is."""
        tracer, options, label = self._tracer, operator.options, outputs[0]

        def call(role: str, arguments: list[str]) -> list[str]:
            return self._call(options[f"{role}_subgraph_index"], arguments, label)

        if operator.kind == "WHILE":
            while isinstance(condition := tracer.value(call("cond", inputs)[0]), Tensor) and condition:
                inputs = call("body", inputs)
        elif isinstance(condition := tracer.value(inputs[0]), Tensor):
            inputs = call("then" if condition else "else", inputs[1:])
        if not isinstance(condition, Tensor):
            tracer.refuse_condition(operator.kind, condition, outputs)
            return
        for name, result in zip(outputs, inputs, strict=True):
            if result in self._handles:
                self._handles[name] = self._handles[result]
            else:
                tracer.alias(name, result, is_real=not tracer.codes(result))

    def _call(self, index: int, arguments: list[str], label: str) -> list[str]:
        """Inlines a subgraph, and gives the names of its results. Its variables are the same in each call."""
        self._calls += 1
        limits.SUBGRAPH_CALLS.require(self._calls, f'the branches and loops up to "{label}" make', SOURCE)
        graph = self._graphs[index]
        own, lasting = names_of(graph, f"{label}/{self._calls}/"), names_of(graph, f"subgraph {index}/")
        given = dict(zip(graph.inputs, arguments, strict=True))
        names = [given.get(at) or (lasting if x.is_variable else own)[at] for at, x in enumerate(graph.tensors)]
        self.walk(graph, names)
        return [names[at] for at in graph.outputs]

    def _on_state(self, operator: StoredOperator, inputs: list[str], outputs: list[str]) -> None:
        tracer, options = self._tracer, operator.options
        if operator.kind == "VAR_HANDLE":
            self._handles[outputs[0]] = f"variable {options['container']!r} {options['shared_name']!r}"
        elif operator.kind == "CALL_ONCE":
            if self._is_initializing:
                raise ValueError("its initialization calls another")
            self._is_initializing, graph = True, self._graphs[options["init_subgraph_index"]]
            self.walk(graph, names_of(graph, "initial/"))
            self._is_initializing = False
        elif (variable := self._handles[inputs[0]]) not in tracer.values and not self._is_initializing:
            raise UsageError(f"the {variable} has no initial value", hint="convert the model again", key=SOURCE)
        elif self._is_initializing and operator.kind == "ASSIGN_VARIABLE":
            initial = tracer.value(inputs[1])
            tracer.values[variable] = tracer.state(initial) if isinstance(initial, Tensor) else initial
        elif operator.kind == "READ_VARIABLE":
            tracer.apply(operator.kind, lambda x: x.clone(), [variable], outputs, [tracer.scales.get(outputs[0])])
        else:
            tracer.apply(
                operator.kind, lambda x, value: x.copy_(value), [variable, inputs[1]], [written := f"new {variable}"]
            )
            if isinstance(tracer.values[written], Missing):
                tracer.needs.append(written)
