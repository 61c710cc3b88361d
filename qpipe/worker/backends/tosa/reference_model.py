"""Runs Arm's TOSA reference model."""

import functools
from collections.abc import Sequence

import numpy as np
import tosa_reference_model
from tosa.DType import DType
from tosa.TosaGraph import TosaGraph

from qpipe.worker.backends.tosa.graph import Array
from qpipe.worker.process.console import captured

_TYPES = {
    DType.BOOL: "bool",
    DType.INT8: "int8",
    DType.INT16: "int16",
    DType.INT32: "int32",
    DType.INT48: "int64",
    DType.INT64: "int64",
    DType.FP16: "float16",
    DType.BF16: "bfloat16",
    DType.FP32: "float32",
}


class Undefined(ValueError):
    """The specification gives no result for these inputs, as for an index out of range or a sum that overflows."""


@functools.lru_cache(64)
def io(graph: bytes) -> tuple[list[tuple[str, list[int]]], ...]:
    """Gives the dtype and shape of each input, and of each output."""
    if graph[4:8] != b"TOSA":
        raise ValueError("it is not a TOSA graph")
    block = TosaGraph.GetRootAs(graph).Regions(0).Blocks(0)
    tensors = {tensor.Name(): tensor for tensor in map(block.Tensors, range(block.TensorsLength()))}
    sides = map(block.Inputs, range(block.InputsLength())), map(block.Outputs, range(block.OutputsLength()))
    return tuple(
        [(_TYPES[x.Type()], [x.Shape(axis) for axis in range(x.ShapeLength())]) for x in map(tensors.__getitem__, side)]
        for side in sides
    )


def run(graph: bytes, inputs: Sequence[Array]) -> list[Array]:
    """Inputs and outputs are flat bytes, as a delegate sees them."""
    arrays = [memory.view(dtype).reshape(shape) for memory, (dtype, shape) in zip(inputs, io(graph)[0], strict=True)]
    with captured() as output:  # it warns about its version on every call
        results, status = tosa_reference_model.run(graph, arrays)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        cause = [line.strip() for line in output.getvalue().splitlines() if line.strip() and "version" not in line]
        kind = Undefined if status == tosa_reference_model.GraphStatus.TOSA_UNPREDICTABLE else ValueError
        raise kind(f"the TOSA reference model answers {status.name}: {' '.join(cause[:2])}")
    return [np.frombuffer(result.tobytes(), np.uint8) for result in results]
