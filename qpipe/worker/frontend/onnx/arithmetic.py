"""Holds ONNX's operators that work element by element, reduce, or multiply matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from qpipe.worker.frontend.imported import indexing
from qpipe.worker.frontend.imported.operands import Function, is_known, number, numbers, require
from qpipe.worker.frontend.onnx.table import OPERATORS, operator

_UNARY = {
    **{name: name.lower() for name in "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round".split()},  # noqa: SIM905
    **{name: name.lower() for name in ("Sigmoid", "Sign", "Sin", "Sqrt", "Tanh")},
    "Not": "logical_not",
}
_BINARY = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
}
_CASTS = {
    **dict.fromkeys((TensorProto.FLOAT, TensorProto.DOUBLE), torch.float32),
    **{
        getattr(TensorProto, x.upper()): getattr(torch, x) for x in ("bool", "int8", "int16", "int32", "int64", "uint8")
    },
}


def _unary(function: Function) -> Function:
    return lambda x: function(x)


def _binary(function: Function) -> Function:
    return lambda a, b: function(a, _as_number(b, a))


def _as_number(x: Tensor, other: Tensor) -> Any:
    """A PyTorch model has a number there, which a lookup table can take in."""
    is_single = is_known(x) and x.numel() == 1 and x.dim() <= other.dim() and x.is_floating_point()
    return number(x, "") if is_single else x


OPERATORS |= {name: _unary(getattr(torch, own)) for name, own in _UNARY.items()}
OPERATORS |= {name: _binary(getattr(torch, own)) for name, own in _BINARY.items()}
OPERATORS |= {name: _unary(getattr(functional, name.lower())) for name in ("HardSwish", "Mish", "Softplus", "Softsign")}
OPERATORS |= {
    "Max": lambda *xs: functools.reduce(torch.maximum, xs),
    "Mean": lambda *xs: functools.reduce(torch.add, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(torch.minimum, xs),
    "Sum": lambda *xs: functools.reduce(torch.add, xs),
}


@operator("Celu")
def _celu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return functional.celu(x, alpha)


@operator("Elu")
def _elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return functional.elu(x, alpha)


@operator("Selu")
def _selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return functional.elu(x, alpha) * gamma


@operator("Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return functional.threshold(x, alpha, 0)


@operator("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Where")
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Div")
def _div(a: Tensor, b: Tensor) -> Tensor:
    return a / _as_number(b, a) if a.is_floating_point() else a.div(b, rounding_mode="trunc")


@operator("Pow")
def _pow(x: Tensor, exponent: Tensor) -> Tensor:
    result = x.pow(_as_number(exponent, x))
    return result if result.dtype == x.dtype else result.to(x.dtype)


@operator("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    require(to=to in _CASTS)
    return x if x.dtype == _CASTS[to] else x.to(_CASTS[to])


@operator("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if all(is_known(bound) or not isinstance(bound, Tensor) for bound in (min, max)):
        low, high = (None if bound is None else number(bound, "") for bound in (min, max))
        return x if low is high is None else x.clamp(low, high)
    return x.clamp(min, max)


@operator("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    is_pytorchs = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5
    return functional.hardsigmoid(x) if is_pytorchs else (x * alpha + beta).clamp(0, 1)


@operator("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    by_channel = [*[1] * x.dim(), *slope.shape][1 - x.dim()] if x.dim() > 1 else 1
    return functional.prelu(x, slope.flatten()) if by_channel == slope.numel() else torch.where(x < 0, x * slope, x)


def _softmax(function: Function) -> Function:
    def call(x: Tensor, *, opset: int, axis: int | None = None) -> Any:
        axis = (-1 if opset >= 13 else 1) if axis is None else axis
        if opset >= 13 or axis % x.dim() == x.dim() - 1:
            return function(x, axis)
        return function(x.flatten(axis), -1).reshape(x.shape)

    return call


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Function:
    def call(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        named = [] if axes is None else numbers(axes, "axes")
        require(**{"input of no elements": x.numel(), "input of booleans": x.dtype != torch.bool})
        if not x.dim() or (noop_with_empty_axes and not named):
            return function(x.unsqueeze(0), [0], False).to(x.dtype)
        result = function(x, named or list(range(x.dim())), bool(keepdims))
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return call


def _product(x: Tensor, axes: list[int], keeps: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keeps)
    return x


def _extreme(function: Function) -> Function:
    def call(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return call


OPERATORS |= {"Softmax": _softmax(torch.softmax), "LogSoftmax": _softmax(torch.log_softmax)}
OPERATORS |= {"ArgMax": _extreme(torch.argmax), "ArgMin": _extreme(torch.argmin)}
OPERATORS |= {
    "ReduceL1": _reduction(lambda x, *where: x.abs().sum(*where)),
    "ReduceL2": _reduction(lambda x, *where: (x * x).sum(*where).sqrt()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, *where: (x * x).sum(*where)),
}


@operator("CumSum")
def _cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return indexing.cumulative_sum(x, number(axis, "axis"), exclusive, reverse)


@operator("TopK")
def _top(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    require(**{"input of integers": x.is_floating_point()})  # their ties have an order that PyTorch does not keep
    return x.topk(number(k, "k"), axis, bool(largest))


@operator("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return functional.linear(a, b.T) if is_known(b) and b.dim() == 2 and b.is_floating_point() else a @ b


@operator("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, weight = a.T if transA else a, b if transB else b.T
    product = functional.linear(a, weight * alpha) if is_known(b) else a @ weight.T * alpha
    return product if c is None else product + (c if beta == 1 else c * beta)


@operator("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)
