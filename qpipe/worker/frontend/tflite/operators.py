"""Holds TFLite's built-in operators. Each function takes those options that it has a parameter for."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qpipe.facts.model import Codes
from qpipe.worker.frontend.imported import codes, indexing
from qpipe.worker.frontend.imported.operands import Function, is_known, number, numbers, require
from qpipe.worker.frontend.tflite import neural, schema
from qpipe.worker.frontend.tflite.neural import activated

_UNARY = {
    **{x.upper(): x for x in ("abs", "ceil", "cos", "exp", "floor", "log", "logical_not", "neg", "relu", "round")},
    **{x.upper(): x for x in ("rsqrt", "sin", "sqrt", "square", "tanh")},
    "LOGISTIC": "sigmoid",
}
_BINARY = {
    **{x.upper(): x for x in ("add", "logical_and", "logical_or", "maximum", "minimum", "mul", "pow", "sub")},
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "FLOOR_DIV": "floor_divide",
    "FLOOR_MOD": "remainder",
}
_REDUCTIONS = {"MEAN": "mean", "REDUCE_ALL": "all", "REDUCE_MAX": "amax", "REDUCE_MIN": "amin", "SUM": "sum"}


def _unary(function: Function) -> Function:
    return lambda x: function(x)


def _binary(function: Function) -> Function:
    return lambda a, b, fused_activation_function=0: activated(function(a, b), fused_activation_function)


def _reduction(function: Function) -> Function:
    def call(x: Tensor, axes: Tensor, keep_dims: bool = False) -> Any:
        named = sorted({axis % x.dim() for axis in numbers(axes, "axis")})
        return _typed(function(x, named, keep_dims), x.dtype) if named else x

    return call


def _typed(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _cast(x: Tensor, *, result: schema.StoredTensor) -> Tensor:
    require(**{f"type {result.dtype}": result.dtype in ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")})
    return _typed(x, getattr(torch, result.dtype))


def _reshape(x: Tensor, shape: Tensor | None = None, *, new_shape: Any = None, result: schema.StoredTensor) -> Tensor:
    return x.reshape(numbers(shape, "shape") if shape is not None and shape.dim() == 1 else new_shape or result.shape)


def _slice(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    for axis, (start, count) in enumerate(zip(numbers(begin, "begin"), numbers(size, "size"), strict=True)):
        x = indexing.sliced(x, axis, slice(start, None if count == -1 else start + count))
    return x


def _strided_slice(
    x: Tensor,
    *bounds: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    require(ellipsis_mask=not ellipsis_mask, new_axis_mask=not new_axis_mask, offset=not offset)
    for axis, (start, end, step) in enumerate(zip(*(numbers(given, "bounds") for given in bounds), strict=True)):
        first = None if begin_mask >> axis & 1 else start
        if shrink_axis_mask >> axis & 1:
            x = indexing.sliced(x, axis, slice(first, (first or 0) + 1 or None))
        else:
            x = indexing.sliced(x, axis, slice(first, None if end_mask >> axis & 1 else end, step))
    return (
        x.reshape([size for axis, size in enumerate(x.shape) if not shrink_axis_mask >> axis & 1])
        if shrink_axis_mask
        else x
    )


def _split(axis: Tensor, x: Tensor, num_splits: int) -> list[Tensor]:
    along = number(axis, "axis")
    return indexing.split(x, along, [x.shape[along] // num_splits] * num_splits)


def _split_by_sizes(x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    along, given = number(axis, "axis"), numbers(sizes, "sizes")
    return indexing.split(x, along, [x.shape[along] - sum(given) - 1 if size == -1 else size for size in given])


def _pairs(amounts: Tensor) -> list[tuple[int, int]]:
    flat = numbers(amounts, "paddings")
    return list(zip(flat[::2], flat[1::2], strict=True))


def _pad(x: Tensor, amounts: Tensor, value: Tensor | None = None) -> Tensor:
    return indexing.padded(x, _pairs(amounts), "constant", 0 if value is None else number(value, "constant_values"))


def _updated(x: Tensor, update: Tensor, start: Tensor) -> Tensor:
    """An update that would reach past the end is moved back."""
    firsts = np.clip(numbers(start, "start_indices"), 0, np.subtract(x.shape, update.shape)).tolist()
    spans = [slice(first, first + size) for first, size in zip(firsts, update.shape, strict=True)]

    def within(part: Tensor, axis: int) -> Tensor:
        if axis == x.dim():
            return update
        span = spans[axis]
        before, own, after = (indexing.sliced(part, axis, x) for x in (slice(span.start), span, slice(span.stop, None)))
        parts = [y for y in (before, within(own, axis + 1), after) if y.numel()]
        return torch.cat(parts, axis) if parts[1:] else parts[0]

    return within(x, 0)


def _gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    require(batch_dims=not batch_dims)
    return indexing.gathered(x, indices, axis)


def _space_to_batch(x: Tensor, block: Tensor, amounts: Tensor) -> Tensor:
    blocks, channels = numbers(block, "block_shape"), x.shape[-1]
    x = indexing.padded(x, [(0, 0), *_pairs(amounts), (0, 0)], "constant")
    sizes = [size // own for size, own in zip(x.shape[1:-1], blocks, strict=True)]
    parts = x.reshape(len(x), *(size for pair in zip(sizes, blocks, strict=True) for size in pair), channels)
    return parts.permute(*range(2, parts.dim(), 2), 0, *range(1, parts.dim(), 2)).reshape(-1, *sizes, channels)


def _batch_to_space(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    count = len(blocks := numbers(block, "block_shape"))
    order = count, *(axis for at in range(count) for axis in (count + 1 + at, at)), 2 * count + 1
    whole = (
        x.reshape(*blocks, -1, *x.shape[1:])
        .permute(order)
        .reshape(-1, *np.multiply(x.shape[1:-1], blocks).tolist(), x.shape[-1])
    )
    for axis, (before, after) in enumerate(_pairs(crops), 1):
        whole = indexing.sliced(whole, axis, slice(before, whole.shape[axis] - after))
    return whole


def _cumulative_sum(x: Tensor, axis: Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return indexing.cumulative_sum(x, number(axis, "axis"), exclusive, reverse)


def _matrix_product(a: Tensor, b: Tensor, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    rows, columns = a.mT if adj_x else a, b.mT if adj_y else b
    return functional.linear(rows, columns.T) if is_known(b) and b.dim() == 2 else rows @ columns


def _softmax(x: Tensor, beta: float = 0, *, encodings: Sequence[Codes | None]) -> Tensor:
    if beta != 1 and (own := encodings[0]) and beta > 0:
        return codes.rounded(x * beta, own.model_copy(update={"scale": own.scale * beta})).softmax(-1)
    return (x if beta == 1 else x * beta).softmax(-1)


def _squared_difference(a: Tensor, b: Tensor, *, encodings: Sequence[Codes | None]) -> Tensor:
    difference = a - b
    if (first := encodings[0]) and (second := encodings[1]) and first.dtype == "int8":
        wide = Codes(dtype="int16", scale=(first.scale + second.scale) / 128, zero_point=0)
        difference = codes.rounded(difference, wide)
    return difference * difference


def _extreme(function: Function) -> Function:
    return lambda x, axis, *, result: _cast(function(x, number(axis, "axis")), result=result)


OPERATORS: dict[str, Function] = {
    **{name: _unary(getattr(torch, own)) for name, own in _UNARY.items()},
    **{name: _binary(getattr(torch, own)) for name, own in _BINARY.items()},
    **{name: _reduction(getattr(torch, own)) for name, own in _REDUCTIONS.items()},
    **neural.OPERATORS,
    "ADD_N": lambda *xs: functools.reduce(torch.add, xs),
    "ARG_MAX": _extreme(torch.argmax),
    "ARG_MIN": _extreme(torch.argmin),
    "BATCH_MATMUL": _matrix_product,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_ARGS": lambda a, b: torch.tensor(
        torch.broadcast_shapes(numbers(a, "s0"), numbers(b, "s1")), dtype=a.dtype
    ),
    "BROADCAST_TO": lambda x, shape: x.expand(numbers(shape, "shape")),
    "CAST": _cast,
    "CONCATENATION": lambda *xs, axis=0, fused_activation_function=0: activated(
        torch.cat(xs, axis), fused_activation_function
    ),
    "CUMSUM": _cumulative_sum,
    "DEQUANTIZE": lambda x: x,  # a tensor of codes stands for its real values
    "QUANTIZE": lambda x: x,
    "DIV": _binary(lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc")),
    "DYNAMIC_UPDATE_SLICE": _updated,
    "ELU": _unary(functional.elu),
    "EMBEDDING_LOOKUP": lambda indices, table: indexing.gathered(table, indices, 0),
    "EXPAND_DIMS": lambda x, axis: x.unsqueeze(number(axis, "axis")),
    "FILL": lambda shape, value: value.expand(numbers(shape, "dims")).clone(),
    "GATHER": _gather,
    "GATHER_ND": lambda x, indices: x[indices.unbind(-1)],
    "GELU": lambda x, approximate=False: functional.gelu(x, approximate="tanh" if approximate else "none"),
    "HARD_SWISH": _unary(functional.hardswish),
    "L2_NORMALIZATION": lambda x: functional.normalize(x, dim=-1, eps=1e-6),
    "LEAKY_RELU": lambda x, alpha=0: functional.leaky_relu(x, alpha),
    "LOG_SOFTMAX": lambda x: x.log_softmax(-1),
    "MIRROR_PAD": lambda x, amounts, mode=0: indexing.padded(x, _pairs(amounts), "symmetric" if mode else "reflect"),
    "PACK": lambda *xs, axis=0: torch.stack(xs, axis),
    "PAD": _pad,
    "PADV2": _pad,
    "RELU6": lambda x: activated(x, 3),
    "RELU_N1_TO_1": lambda x: activated(x, 2),
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda x, axes: x.flip(numbers(axes, "axis")),
    "SELECT_V2": lambda condition, a, b: torch.where(condition, a, b),
    "SHAPE": lambda x, *, result: _cast(torch.tensor(list(x.shape), dtype=torch.int64), result=result),
    "SLICE": _slice,
    "SOFTMAX": _softmax,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUARED_DIFFERENCE": _squared_difference,
    "SQUEEZE": lambda x, squeeze_dims=(): indexing.squeezed(x, squeeze_dims),
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda x, repeats: x.repeat(numbers(repeats, "multiples")),
    "TRANSPOSE": lambda x, order: x.permute(numbers(order, "perm")),
    "UNPACK": lambda x, axis=0: [x.select(axis, at) for at in range(x.shape[axis])],
    "ZEROS_LIKE": lambda x: torch.zeros(x.shape, dtype=x.dtype),
}
