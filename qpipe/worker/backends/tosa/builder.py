"""Writes TOSA operators, most often to take the place of one."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.tosa.graph import SHAPE, Block, Operator, TosaTensor

PROPAGATE = ts.NanPropagationMode.PROPAGATE


class TosaBuilder:
    """New tensors are named after `stem`, by which they are traced back to the user's layer."""

    def __init__(self, block: Block, stem: str) -> None:
        self.block, self.stem = block, stem
        self.tensors, self.operators = dict(block.tensors), list[Operator]()

    def __call__(self, op: str, inputs: Sequence[str], shape: Sequence[int], dtype: str, **attributes: Any) -> str:
        name = next(name for number in count() if (name := f"{self.stem}_n{number}") not in self.tensors)
        self.tensors[name] = TosaTensor(name, tuple(map(int, shape)), dtype)
        self.operators.append(Operator(op, tuple(inputs), (name,), attributes))
        return name

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape

    def dtype(self, name: str) -> str:
        return self.tensors[name].dtype

    def constant(self, values: Any, dtype: str) -> str:
        array = np.asarray(values)
        name = self("CONST_SHAPE" if dtype == SHAPE else "CONST", [], array.shape, dtype)
        self.tensors[name] = replace(self.tensors[name], values=array.ravel)
        return name

    def again(
        self, operator: Operator, inputs: Sequence[str], shape: Sequence[int] | None = None, **changes: Any
    ) -> str:
        """Adds the same operator on other inputs."""
        result = self.tensors[operator.output]
        attributes = {**operator.attributes, **changes}
        return self(operator.op, inputs, result.shape if shape is None else shape, result.dtype, **attributes)

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self("RESHAPE", [name, self.constant(shape, SHAPE)], shape, self.dtype(name))

    def transpose(self, name: str, order: Sequence[int]) -> str:
        return self("TRANSPOSE", [name], [self.shape(name)[axis] for axis in order], self.dtype(name), perms=order)

    def slice(self, name: str, start: Sequence[int], shape: Sequence[int]) -> str:
        return self("SLICE", [name, self.constant(start, SHAPE), self.constant(shape, SHAPE)], shape, self.dtype(name))

    def concat(self, names: Sequence[str], axis: int) -> str:
        shape = list(self.shape(names[0]))
        shape[axis] = sum(self.shape(name)[axis] for name in names)
        return self("CONCAT", names, shape, self.dtype(names[0]), axis=axis)

    def clamp(self, name: str, low: int, high: int) -> str:
        dtype = self.dtype(name)
        low_bytes, high_bytes = (list(np.array(bound, dtype).tobytes()) for bound in (low, high))
        return self("CLAMP", [name], self.shape(name), dtype, min_val=low_bytes, max_val=high_bytes, nan_mode=PROPAGATE)

    def replacing(self, old: Operator, result: str) -> Block:
        """Gives the block with the new operators in place of `old`. The last of them has given `result`."""
        assert self.operators[-1].outputs == (result,)
        assert replace(self.tensors[result], name=old.output) == self.tensors[old.output]
        new = *self.operators[:-1], replace(self.operators[-1], outputs=old.outputs)
        at, operators = self.block.operators.index(old), self.block.operators
        block = replace(self.block, operators=(*operators[:at], *new, *operators[at + 1 :]), tensors=self.tensors)
        needed = block.giving([*block.outputs, *block.inputs])  # an input keeps its place even if nothing reads it
        return replace(needed, outputs=block.outputs)
