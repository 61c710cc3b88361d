"""Reads the graph of a TFLite file, and runs that file on LiteRT's reference kernels."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend.imported.tracing import FileInput, Traced, Tracer
from qpipe.worker.frontend.tflite import schema
from qpipe.worker.frontend.tflite.schema import StoredTensor
from qpipe.worker.frontend.tflite.walker import Walker, names_of, scales_of

RUNTIME, ROUNDS_TWICE = "LiteRT", True


def read(file: Path, spec: ModelSpec) -> Traced:
    subgraphs, tracer = schema.subgraphs(file.read_bytes()), Tracer(file.name)
    main, names = subgraphs[0], names_of(subgraphs[0])
    tracer.declare([_input(names[at], main.tensors[at], spec) for at in main.inputs], spec.inputs)
    Walker(subgraphs, tracer).walk(main, names)
    traced = tracer.finish([names[at] for at in main.outputs], spec.until)
    is_hybrid = any(x.data is not None and scales_of(x) for x in main.tensors)
    return dataclasses.replace(
        traced, is_hybrid=is_hybrid and not any(x.data is None and scales_of(x) for x in main.tensors)
    )


def whole(file: Path) -> bytes:
    return file.read_bytes()


def started(data: bytes, outputs: Sequence[str]) -> Callable[[Mapping[str, Any]], list[Any]]:
    """Gives a function for each call of one sequence."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    new = functools.partial(Interpreter, model_content=data, experimental_preserve_all_tensors=True)
    main, is_first, ordinary = schema.subgraphs(data)[0], True, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    # The reference kernel of SUM ignores the scales of codes.
    sums_codes = any(x.kind == "SUM" and scales_of(main.tensors[x.inputs[0]]) for x in main.operators)
    try:
        interpreter = new(experimental_op_resolver_type=ordinary if sums_codes else OpResolverType.BUILTIN_REF)
    except ValueError:  # a few operators, such as ELU, are not among the reference kernels
        interpreter = new(experimental_op_resolver_type=ordinary)
    places = {name: at for at, name in enumerate(names_of(main))}

    def call(given: Mapping[str, Any]) -> list[Any]:
        nonlocal is_first
        arrays = {places[name]: np.asarray(x, main.tensors[places[name]].dtype) for name, x in given.items()}
        if is_first:
            for at, x in arrays.items():
                interpreter.resize_tensor_input(at, list(x.shape))
            interpreter.allocate_tensors()
            is_first = False
        for at, x in arrays.items():
            interpreter.set_tensor(at, x)
        interpreter.invoke()
        return [interpreter.get_tensor(places[name]) for name in outputs]

    return call


def _input(name: str, tensor: StoredTensor, spec: ModelSpec) -> FileInput:
    """An open size keeps the one that the file stores beside it, unless the spec gives another."""
    shape = ["?" if spec.inputs and axis in tensor.open_axes else size for axis, size in enumerate(tensor.shape)]
    return FileInput(name, shape, tensor.dtype, scales_of(tensor))
