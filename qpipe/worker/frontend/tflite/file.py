"""Walks the graph of a TFLite file, and runs that file on LiteRT's reference kernels."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qpipe import limits
from qpipe.errors import UsageError
from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend.imported.tracing import QUANTIZED, SOURCE, FileInput, Missing, Traced, Tracer, tensor_of
from qpipe.worker.frontend.tflite import schema
from qpipe.worker.frontend.tflite.operators import OPERATORS
from qpipe.worker.frontend.tflite.schema import StoredOperator, StoredTensor, Subgraph

RUNTIME = "LiteRT"
_STATEFUL = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")
KINDS = (*OPERATORS, *_STATEFUL)


def read(file: Path, spec: ModelSpec) -> Traced:
    graphs, tracer = schema.subgraphs(file.read_bytes()), Tracer(file.name)
    main, names = graphs[0], _names(graphs[0])
    tracer.declare([_input(names[at], main.tensors[at], spec) for at in main.inputs], spec.inputs)
    _Walker(graphs, tracer).walk(main, names)
    traced = tracer.finish([names[at] for at in main.outputs], spec.until)
    return dataclasses.replace(traced, is_hybrid=any(x.data is not None and x.scales.size for x in main.tensors))


def run(file: Path, traced: Traced, calls: Iterable[Sequence[Tensor]]) -> list[list[Any]]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    new = functools.partial(
        Interpreter, model_content=(data := file.read_bytes()), experimental_preserve_all_tensors=True
    )
    try:
        interpreter = new(experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    except ValueError:  # a few operators, such as ELU, are not among the reference kernels
        interpreter = new(experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    places, results = {name: at for at, name in enumerate(_names(schema.subgraphs(data)[0]))}, list[list[Any]]()
    for inputs in calls:
        given = traced.fixed | dict(zip(traced.inputs, inputs, strict=True))
        if not results:
            for name, x in given.items():
                interpreter.resize_tensor_input(places[name], list(x.shape))
            interpreter.allocate_tensors()
        for name, x in given.items():
            interpreter.set_tensor(places[name], x.numpy())
        interpreter.invoke()
        results.append([interpreter.get_tensor(places[name]) for name in traced.outputs])
    return results


def _names(graph: Subgraph, prefix: str = "") -> list[str]:
    """Makes the names distinct, since a file's may be empty or repeat."""
    found: dict[str, None] = {}
    for at, tensor in enumerate(graph.tensors):
        name = prefix + (tensor.name or "tensor")
        found[f"{name}_{at}" if name in found or not tensor.name else name] = None
    return list(found)


def _input(name: str, tensor: StoredTensor, spec: ModelSpec) -> FileInput:
    """An open size keeps the one that the file stores beside it, unless the spec gives another."""
    shape = ["?" if spec.inputs and axis in tensor.open_axes else size for axis, size in enumerate(tensor.shape)]
    return FileInput(name, shape, tensor.dtype)


def _is_coded(tensor: StoredTensor) -> bool:
    return bool(tensor.scales.size) and tensor.dtype.startswith(("int", "uint"))


def _constant(tensor: StoredTensor) -> Tensor | Missing:
    assert tensor.data is not None
    if not _is_coded(tensor):
        return tensor_of(tensor.data)
    shape = [-1 if axis == tensor.axis else 1 for axis in range(len(tensor.shape))] if tensor.scales.size > 1 else []
    zero_points = np.resize(tensor.zero_points, tensor.scales.size).reshape(shape)
    return tensor_of((tensor.data - zero_points.astype(np.float64)) * tensor.scales.reshape(shape))


class _Walker:
    def __init__(self, graphs: list[Subgraph], tracer: Tracer) -> None:
        self._graphs, self._tracer = graphs, tracer
        self._handles: dict[str, str] = {}
        """This has the variable that each handle stands for. Its name there is that of its initial value or buffer."""
        self._is_initializing = False

    def walk(self, graph: Subgraph, names: list[str]) -> None:
        values = self._tracer.values
        for name, tensor in zip(names, graph.tensors, strict=True):
            if tensor.is_variable:
                limits.require_tensors([tensor.shape], "the variables", SOURCE)
                values[name] = self._tracer.state(torch.zeros(tensor.shape))
            elif tensor.data is not None and name not in values:
                values[name] = _constant(tensor)
        for operator in graph.operators:
            inputs, outputs = (
                ["" if at == -1 else names[at] for at in side] for side in (operator.inputs, operator.outputs)
            )
            tensors = [graph.tensors[at] for at in (*operator.outputs, *operator.inputs) if at != -1]
            function = OPERATORS.get(operator.kind)
            if operator.kind in _STATEFUL:
                self._on_state(operator, inputs, outputs)
            elif operator.kind == "QUANTIZE" or (function and any(_is_coded(x) and x.data is None for x in tensors)):
                self._tracer.apply(QUANTIZED, None, inputs, outputs)
            else:
                given = operator.options | {"result": tensors[0]}
                wanted = inspect.signature(function).parameters if function else ()
                function = function and functools.partial(function, **{x: y for x, y in given.items() if x in wanted})
                self._tracer.apply(operator.kind, function, inputs, outputs)

    def _on_state(self, operator: StoredOperator, inputs: list[str], outputs: list[str]) -> None:
        tracer, options = self._tracer, operator.options
        if operator.kind == "VAR_HANDLE":
            self._handles[outputs[0]] = f"variable {options['container']!r} {options['shared_name']!r}"
        elif operator.kind == "CALL_ONCE":
            if self._is_initializing:
                raise ValueError("its initialization calls another")
            self._is_initializing, graph = True, self._graphs[options["init_subgraph_index"]]
            self.walk(graph, _names(graph, "initial/"))
            self._is_initializing = False
        elif (variable := self._handles[inputs[0]]) not in tracer.values and not self._is_initializing:
            raise UsageError(f"the {variable} has no initial value", hint="convert the model again", key=SOURCE)
        elif self._is_initializing and operator.kind == "ASSIGN_VARIABLE":
            initial = tracer.value(inputs[1])
            tracer.values[variable] = tracer.state(initial) if isinstance(initial, Tensor) else initial
        elif operator.kind == "READ_VARIABLE":
            tracer.apply(operator.kind, lambda x: x.clone(), [variable], outputs)
        else:
            tracer.apply(
                operator.kind, lambda x, value: x.copy_(value), [variable, inputs[1]], [written := f"new {variable}"]
            )
            if isinstance(tracer.values[written], Missing):
                tracer.needs.append(written)
