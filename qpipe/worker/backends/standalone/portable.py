"""Translates into TOSA the operators that Arm's partitioner leaves to ExecuTorch's portable kernels.

These are the conversions to and from float, the writes of state, and the arithmetic of counters and indices. For that,
the graph has 64-bit integers too, as TOSA 1.1 does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tosa_serializer as ts
from torch.utils import _pytree as pytree  # private, and the one walker of nested arguments that torch has

from qpipe.facts.operators import DATA_MOVEMENT, plain_name
from qpipe.facts.program import Instruction, Tensor
from qpipe.worker.backends.standalone import operators
from qpipe.worker.backends.tosa.builder import PROPAGATE, TosaBuilder
from qpipe.worker.backends.tosa.graph import SHAPE, Array, numpy_type
from qpipe.worker.pte import kernels

_TYPES = {"float32": "fp32", "uint8": "int8"} | {x: x for x in ("bool", "int8", "int16", "int32", "int64")}
_COMPARISONS = {"eq": "EQUAL", "gt": "GREATER", "ge": "GREATER_EQUAL"}
_MIRRORED, _NEGATED = {"lt": "gt", "le": "ge"}, {"ne": "eq"}
_BINARY = {
    x: x.upper() for x in ("add", "sub", "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
}
_REDUCTIONS = {
    "sum": "REDUCE_SUM",
    "amax": "REDUCE_MAX",
    "any": "REDUCE_MAX",
    "amin": "REDUCE_MIN",
    "all": "REDUCE_MIN",
}
_BASES = {"log2": 2, "log10": 10}
_PADS = ("constant_pad_nd", "pad", "diag")
"""These move data, but add values of their own."""


class Inexpressible(Exception):
    """Its text names what the generator has no kernel for."""


@dataclass(frozen=True)
class TypedTensor:
    name: str
    dtype: str
    """This is PyTorch's type, which unlike TOSA's tells whether a byte has a sign."""


def tosa_type(dtype: str) -> str:
    if dtype not in _TYPES:
        raise Inexpressible(f"{dtype} tensors")
    return _TYPES[dtype]


class PortableBuilder(TosaBuilder):
    """Adds PyTorch's broadcasting and conversions to TOSA's operators."""

    def constant(self, values: Any, dtype: str) -> str:
        return super().constant(np.asarray(values).astype(numpy_type(dtype)), dtype)

    def array(self, name: str) -> Array | None:
        read = self.tensors[name].values
        return np.reshape(read(), self.shape(name)) if read else None

    def identity(self, name: str) -> str:
        return self("IDENTITY", [name], self.shape(name), self.dtype(name))

    def shaped(self, name: str, shape: Sequence[int]) -> str:
        if self.shape(name) == tuple(shape):
            return name
        values = self.array(name)
        return self.reshape(name, shape) if values is None else self.constant(values.reshape(shape), self.dtype(name))

    def expanded(self, name: str, shape: Sequence[int]) -> str:
        own = (1,) * (len(shape) - len(self.shape(name))) + self.shape(name)
        if own == tuple(shape):
            return self.shaped(name, shape)
        multiples = self.constant([size // given for size, given in zip(shape, own, strict=True)], SHAPE)
        return self("TILE", [self.shaped(name, own), multiples], shape, self.dtype(name))

    def broadcasting(self, op: str, *names: str) -> str:
        """Adds an elementwise operator."""
        shape = np.broadcast_shapes(*map(self.shape, names))
        inputs = [self.shaped(x, (1,) * (len(shape) - len(self.shape(x))) + self.shape(x)) for x in names]
        inputs += [self.constant([0], "int8")] if op == "MUL" else []
        attributes = {"nan_mode": PROPAGATE} if op in ("MAXIMUM", "MINIMUM") else {}
        return self(op, inputs, shape, "bool" if op in _COMPARISONS.values() else self.dtype(names[-1]), **attributes)

    def cast(self, name: str, dtype: str) -> str:
        if (self.dtype(name), dtype) == ("int64", "fp32"):
            return self._real(name)
        if (self.dtype(name), dtype) == ("fp32", "int64"):
            name = self.cast(name, "int32")
        return name if self.dtype(name) == dtype else self("CAST", [name], self.shape(name), dtype)

    def _real(self, wide: str) -> str:
        """Converts 64 bits in two signed halves, since TOSA has no such cast."""
        op, low = self.broadcasting, self.cast(wide, "int32")
        high = op("LOGICAL_RIGHT_SHIFT", op("SUB", wide, self.cast(low, "int64")), self.constant(32, "int64"))
        scaled = op("MUL", self.cast(self.cast(high, "int32"), "fp32"), self.constant(2.0**32, "fp32"))
        return op("ADD", scaled, self.cast(low, "fp32"))

    def converted(self, value: TypedTensor | float, dtype: str) -> str:
        """Converts a tensor or a number as PyTorch does."""
        if not isinstance(value, TypedTensor):
            return self.constant(value, dtype)
        name = value.name
        if value.dtype == "uint8" and dtype != "int8":
            name = self.broadcasting("BITWISE_AND", self.cast(name, "int32"), self.constant(255, "int32"))
        elif value.dtype == "float32" and dtype == "bool":
            return self.broadcasting("LOGICAL_NOT", self.broadcasting("EQUAL", name, self.constant(0, "fp32")))
        elif value.dtype == "float32" and dtype != "fp32":
            is_positive = self.broadcasting("GREATER", name, self.constant(0, "fp32"))
            name = self.broadcasting("SELECT", is_positive, *(self.broadcasting(x, name) for x in ("FLOOR", "CEIL")))
            name = self.cast(name, "int32")
        return self.cast(name, dtype)


Arguments = dict[str, Any]


def translate(build: PortableBuilder, instruction: Instruction, arguments: Arguments) -> list[str]:
    """Gives the results of an instruction, whose tensor arguments are `TypedTensor`s."""
    name, operands = plain_name(instruction.name), _operands(arguments)
    if all(build.array(x.name) is not None for x in operands) and instruction.namespace != "qpipe":
        results = _evaluated(instruction, arguments, lambda x: _torch_values(build, x))
        return [build.constant(x, tosa_type(x.dtype.name)) for x in results]
    if name in DATA_MOVEMENT and name not in ("copy", *_PADS) and (moved := _moved(build, instruction, arguments)):
        return moved
    if instruction.namespace == "qpipe":
        return [_custom(build, name, arguments, instruction.writes[0].shape, tosa_type(instruction.writes[0].dtype))]
    if name == "topk":
        return _top(build, arguments, instruction.writes)
    if len(instruction.writes) != 1 or not (result := _computed(build, name, arguments, instruction.writes[0])):
        raise Inexpressible(f"the operator {name}")
    (tensor,) = instruction.writes
    return [build.expanded(build.cast(result, tosa_type(tensor.dtype)), tensor.shape)]


def _operands(arguments: Arguments) -> list[TypedTensor]:
    return [x for x in pytree.tree_leaves(arguments) if isinstance(x, TypedTensor)]


def _torch_values(build: PortableBuilder, operand: TypedTensor) -> torch.Tensor:
    return torch.from_numpy(np.array(build.array(operand.name)).astype(operand.dtype))


def _evaluated(
    instruction: Instruction,
    arguments: Arguments,
    values: Callable[[TypedTensor], torch.Tensor],
    dtype: str | None = None,
) -> list[Array]:
    """Runs an instruction's operator in PyTorch."""
    given = pytree.tree_map_only(TypedTensor, values, arguments)
    outputs = [torch.zeros(x.shape, dtype=getattr(torch, dtype or x.dtype)) for x in instruction.writes]
    operator = kernels.operator(instruction.op)
    if instruction.is_in_place:
        return [operator(**given).numpy()]
    names = kernels.written(instruction.op)
    operator(**given, **dict(zip(names, outputs if len(names) == len(outputs) else [outputs], strict=True)))
    return [x.numpy() for x in outputs]


def _moved(build: PortableBuilder, instruction: Instruction, arguments: Arguments) -> list[str] | None:
    """Finds where an operator takes each element from, by running it on positions. Its indices must be constants."""
    indices = _operands({key: x for key, x in arguments.items() if key in ("index", "indices")})
    sources = list(
        dict.fromkeys(_operands({key: x for key, x in arguments.items() if key not in ("index", "indices")}))
    )
    if any(build.array(x.name) is None or x in sources for x in indices):
        return None
    sizes = [math.prod(build.shape(x.name)) for x in sources]
    positions = dict(zip(sources, torch.arange(sum(sizes)).split(sizes), strict=True))

    def values(x: TypedTensor) -> torch.Tensor:
        return positions[x].view(build.shape(x.name)) if x in positions else _torch_values(build, x)

    dtype = tosa_type(instruction.writes[0].dtype)
    pieces = [build.shaped(build.converted(x, dtype), (1, size, 1)) for x, size in zip(sources, sizes, strict=True)]
    table = build.concat(pieces, 1) if len(pieces) > 1 else pieces[0]

    def gathered(taken: Array) -> str:
        if np.array_equal(taken.ravel(), np.arange(sum(sizes))):
            return build.shaped(table, taken.shape)
        if dtype == "int64":  # which TOSA can slice, but not gather
            runs = np.split(flat := taken.ravel(), np.flatnonzero(np.diff(flat) != 1) + 1)
            slices = [build.slice(table, (0, int(run[0]), 0), (1, len(run), 1)) for run in runs]
            return build.shaped(build.concat(slices, 1) if len(slices) > 1 else slices[0], taken.shape)
        picks = build.constant(taken.reshape(1, -1), "int32")
        return build.shaped(build("GATHER", [table, picks], (1, taken.size, 1), dtype), taken.shape)

    return list(map(gathered, _evaluated(instruction, arguments, values, "int64")))


def _computed(build: PortableBuilder, name: str, arguments: Arguments, result: Tensor) -> str | None:
    source = arguments.get("self")
    if name.startswith(("quantize_per_", "dequantize_per_")):
        return _conversion(build, name, arguments)
    if name in ("copy", "to_dim_order", "to"):
        return build.converted(arguments["src" if name == "copy" else "self"], tosa_type(result.dtype))
    if name == "full_like":
        return build.constant(arguments["fill_value"], tosa_type(result.dtype))
    if name in ("argmax", "argmin"):
        return build.shaped(
            _argmax(build, _ordered(build, arguments["self"], name == "argmin"), arguments["dim"]), result.shape
        )
    if name in _REDUCTIONS and source:
        return _reduced(build, name, source, arguments.get("dim"), result)
    if name == "embedding":
        return build.shaped(_gather(build, arguments["weight"], 0, arguments["indices"]), result.shape)
    if name == "gather" or (name == "index" and sum(map(bool, arguments["indices"])) > 1):
        return _picked(build, name, arguments, result)
    if name in ("index", "index_select", "index_put", "index_copy") and source and not arguments.get("accumulate"):
        indices = arguments.get("indices") or [*[None] * (arguments["dim"] % len(result.shape)), arguments["index"]]
        *skipped, index = indices
        if any(skipped) or not index or index.dtype not in ("int32", "int64"):
            return None
        if name in ("index", "index_select"):
            return build.shaped(_gather(build, source, len(skipped), index), result.shape)
        return _scatter(build, source, len(skipped), index, arguments["values" if name == "index_put" else "source"])
    return _elementwise(build, name, arguments, result)


def _conversion(build: PortableBuilder, name: str, arguments: Arguments) -> str | None:
    source, scale, zero = arguments["input"], arguments.get("scale"), arguments.get("zero_point")
    if name.endswith("_channel"):
        shape = [-1 if axis == arguments["axis"] else 1 for axis in range(len(build.shape(source.name)))]
        scale, zero = (
            x and _torch_values(build, x).numpy().reshape(shape)
            for x in (arguments["scales"], arguments["zero_points"])
        )
    if scale is None or isinstance(scale, TypedTensor):
        return None
    zero_point = build.constant(0 if zero is None else zero, "int32")
    if name.startswith("de"):
        centred = build.broadcasting("SUB", build.converted(source, "int32"), zero_point)
        return build.broadcasting("MUL", build.cast(centred, "fp32"), build.constant(scale, "fp32"))
    if not isinstance(zero, int):
        return None
    # As PyTorch does it: by the reciprocal, with ties to even. NaN gives the lowest code.
    steps = build.broadcasting("MUL", source.name, build.constant(1 / scale, "fp32"))
    low, high = (list(np.float32(arguments[key] - zero).tobytes()) for key in ("quant_min", "quant_max"))
    ignore = ts.NanPropagationMode.IGNORE
    clamped = build("CLAMP", [steps], build.shape(steps), "fp32", min_val=low, max_val=high, nan_mode=ignore)
    return build.broadcasting("ADD", build.cast(clamped, "int32"), zero_point)


def _reduced(build: PortableBuilder, name: str, source: TypedTensor, axes: Any, result: Tensor) -> str:
    """Reduces in 32 bits. `any` is the maximum of a mask, and `all` its minimum."""
    dtype = "fp32" if result.is_float else "int32"
    values = build.cast(build.converted(source, "bool" if name in ("any", "all") else dtype), dtype)
    attributes = {} if name == "sum" else {"nan_mode": PROPAGATE}
    shape = list(build.shape(values))
    for axis in [axes] if isinstance(axes, int) else axes or range(len(shape)):
        shape[axis] = 1
        values = build(_REDUCTIONS[name], [values], shape, dtype, axis=axis % len(shape), **attributes)
    return build.shaped(values, result.shape)


def _ordered(build: PortableBuilder, source: TypedTensor, is_reversed: bool) -> str:
    """Gives values of a type that ARGMAX takes, in the same order or in the reverse."""
    if source.dtype in ("int32", "int64"):
        raise Inexpressible(f"a search among {source.dtype} values")
    if source.dtype == "float32":
        return build.broadcasting("SUB", build.constant(0, "fp32"), source.name) if is_reversed else source.name
    name = build.converted(source, "int16")
    return build.broadcasting("BITWISE_NOT", name) if is_reversed else name


def _argmax(build: PortableBuilder, name: str, axis: int | None) -> str:
    """Keeps the axis, and an axis after it, since the reference model gives no result of rank 0."""
    shape = build.shape(name)
    outer, inner = (1, 1) if axis is None else (math.prod(shape[:axis]), math.prod(shape[axis:][1:]))
    rows = build.shaped(name, (outer, math.prod(shape) // outer // inner, inner))
    return build.shaped(build("ARGMAX", [rows], (outer, inner), "int32", axis=1, nan_mode=PROPAGATE), (outer, 1, inner))


def _top(build: PortableBuilder, arguments: Arguments, results: Sequence[Tensor]) -> list[str]:
    source, count = arguments["self"], arguments["k"]
    shape = build.shape(source.name) or (1,)
    axis = arguments["dim"] % len(shape)
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def as_rows(name: str) -> str:
        lines = build.shaped(name, (outer, length, inner))
        return build.shaped(build.transpose(lines, (0, 2, 1)) if inner > 1 else lines, (outer * inner, length, 1))

    def as_result(name: str) -> str:
        lines = build.shaped(name, (outer, inner, count))
        return build.shaped(build.transpose(lines, (0, 2, 1)) if inner > 1 else lines, results[0].shape)

    keys = as_rows(build.converted(source, "int16") if source.dtype in ("uint8", "bool") else source.name)
    rows = TypedTensor(build.shaped(keys, (outer * inner, length)), source.dtype)
    search = {"rows": rows, "count": count, "is_largest": arguments["largest"]}
    indices, table = _custom(build, "top_indices", search, (outer * inner, count), "int32"), as_rows(source.name)
    values = build("GATHER", [table, indices], (outer * inner, count, 1), build.dtype(table))
    return [as_result(values), build.cast(as_result(indices), "int64")]


def _custom(build: PortableBuilder, name: str, arguments: Arguments, shape: Sequence[int], dtype: str) -> str:
    tensors = {key: x.name for key, x in arguments.items() if isinstance(x, TypedTensor)}
    options = {key: x for key, x in arguments.items() if key not in tensors}
    attributes = operators.custom_attributes(name, list(tensors), options)
    return build(operators.CUSTOM, list(tensors.values()), shape, dtype, **attributes)


def _rows(build: PortableBuilder, source: TypedTensor, axis: int, index: TypedTensor) -> tuple[str, str]:
    """Shapes a tensor and its indices for GATHER and SCATTER."""
    shape, count = build.shape(source.name), math.prod(build.shape(index.name))
    rows = build.shaped(source.name, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    picks = build.shaped(index.name, (1, count))
    if (known := build.array(picks)) is not None:  # `negative-index` has seen to the others
        picks = build.constant(np.where(known < 0, known + shape[axis], known), "int32")
    picks = build.cast(picks, "int32")
    return rows, build.expanded(picks, (build.shape(rows)[0], count))


def _gather(build: PortableBuilder, source: TypedTensor, axis: int, index: TypedTensor) -> str:
    rows, picks = _rows(build, source, axis, index)
    return _gathered(build, rows, picks)


def _gathered(build: PortableBuilder, rows: str, picks: str) -> str:
    """TOSA gathers neither masks nor 64-bit integers. Those that a program computes are indices, and fit in 32 bits."""
    table = build.cast(rows, {"int64": "int32", "bool": "int8"}.get(dtype := build.dtype(rows), dtype))
    return build.cast(
        build("GATHER", [table, picks], (*build.shape(picks), build.shape(rows)[2]), build.dtype(table)), dtype
    )


def _picked(build: PortableBuilder, name: str, arguments: Arguments, result: Tensor) -> str | None:
    """Picks each element by its place in the flat source, which is linear in the indices."""
    source, shape = arguments["self"], build.shape(arguments["self"].name)
    indices = (
        {arguments["dim"] % len(shape): arguments["index"]}
        if name == "gather"
        else dict(enumerate(arguments["indices"]))
    )
    indices = {axis: x for axis, x in indices.items() if x}
    if any(x.dtype == "bool" for x in indices.values()) or (
        name == "index" and list(indices) != list(range(len(indices)))
    ):
        return None
    if name == "gather":
        grid = np.indices(result.shape)
        grid[next(iter(indices))] = 0
        places, rows = build.constant(np.ravel_multi_index(tuple(grid), shape), "int32"), len(shape)
    else:
        places, rows = build.constant(0, "int32"), len(indices)
    for axis, index in indices.items():
        stride = build.constant(math.prod(shape[axis + 1 : rows]), "int32")
        places = build.broadcasting("ADD", places, build.broadcasting("MUL", build.cast(index.name, "int32"), stride))
    table = build.shaped(source.name, (1, math.prod(shape[:rows]), math.prod(shape[rows:])))
    return build.shaped(
        _gathered(build, table, build.shaped(places, (1, math.prod(build.shape(places))))), result.shape
    )


def _scatter(build: PortableBuilder, source: TypedTensor, axis: int, index: TypedTensor, values: TypedTensor) -> str:
    (rows, picks), shape = _rows(build, source, axis, index), build.shape(source.name)
    updates = build.expanded(values.name, (*shape[:axis], *build.shape(index.name), *shape[axis + 1 :]))
    updates = build.shaped(updates, (*build.shape(picks), build.shape(rows)[2]))
    return build.shaped(build("SCATTER", [rows, picks, updates], build.shape(rows), build.dtype(rows)), shape)


def _elementwise(build: PortableBuilder, name: str, arguments: Arguments, result: Tensor) -> str | None:
    values = [arguments[key] for key in ("self", "other", "min", "max") if arguments.get(key) is not None]
    kinds = {x.dtype if isinstance(x, TypedTensor) else type(x).__name__ for x in values} | {result.dtype}
    dtype = "fp32" if kinds & {"float", "float32"} else "int64" if "int64" in kinds else "int32"
    if name.startswith("logical_") or (name.startswith("bitwise_") and result.dtype == "bool"):
        return build.broadcasting(f"LOGICAL_{name[8:].upper()}", *(build.converted(x, "bool") for x in values))
    if name == "where":
        choices = (build.converted(x, tosa_type(result.dtype)) for x in values)
        return build.broadcasting("SELECT", arguments["condition"].name, *choices)
    operands = [build.converted(x, dtype) for x in values]
    if name in _BINARY and arguments.get("alpha", 1) == 1:
        return build.broadcasting(_BINARY[name], *operands)
    if name in (*_COMPARISONS, *_MIRRORED, *_NEGATED):
        op = _COMPARISONS[(_MIRRORED | _NEGATED).get(name, name)]
        compared = build.broadcasting(op, *(reversed(operands) if name in _MIRRORED else operands))
        return build.broadcasting("LOGICAL_NOT", compared) if name in _NEGATED else compared
    if name == "clamp":
        ops = [op for op, key in (("MAXIMUM", "min"), ("MINIMUM", "max")) if arguments[key] is not None]
        for op, bound in zip(ops, operands[1:], strict=True):
            operands[0] = build.broadcasting(op, operands[0], bound)
        return operands[0]
    if name in _BASES:
        factor = build.constant(1 / math.log(_BASES[name]), "fp32")
        return build.broadcasting("MUL", build.broadcasting("LOG", *operands), factor)
    if name in ("neg", "abs"):
        negated = build.broadcasting("SUB", build.constant(0, dtype), *operands)
        return negated if name == "neg" else build.broadcasting("MAXIMUM", negated, *operands)
    rounding = {"remainder": "floor", "floor_divide": "floor", "fmod": "trunc"}.get(
        name, arguments.get("rounding_mode")
    )
    if rounding and dtype != "fp32":
        quotient, rest = _divided(build, operands[0], operands[1], rounding == "floor")
        return rest if name in ("remainder", "fmod") else quotient
    return None


def _divided(build: PortableBuilder, dividend: str, divisor: str, rounds_down: bool) -> tuple[str, str]:
    """Gives the quotient and the remainder of integers."""
    op, dtype = build.broadcasting, build.dtype(dividend)
    quotient = op("INTDIV", dividend, divisor)
    if rounds_down:
        rest, zero = op("SUB", dividend, op("MUL", quotient, divisor)), build.constant(0, dtype)
        signs_differ = op("LOGICAL_XOR", op("GREATER", zero, rest), op("GREATER", zero, divisor))
        is_too_high = op("LOGICAL_AND", signs_differ, op("LOGICAL_NOT", op("EQUAL", rest, zero)))
        quotient = op("SUB", quotient, build.cast(is_too_high, dtype))
    return quotient, op("SUB", dividend, op("MUL", quotient, divisor))
