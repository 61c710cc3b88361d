"""Fills in the templates of anchors. Each leaves its element in `result`, inside loops that are named for it."""

import math
from typing import Any

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.standalone import expressions
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise
from qpipe.worker.backends.standalone.kernels import elementwise
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelWriter, render
from qpipe.worker.backends.standalone.views import View

_CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
_FOLDS = {
    "REDUCE_ALL": "LOGICAL_AND",
    "REDUCE_ANY": "LOGICAL_OR",
    "REDUCE_MAX": "MAXIMUM",
    "REDUCE_MIN": "MINIMUM",
    "REDUCE_PRODUCT": "MUL",
    "REDUCE_SUM": "ADD",
    "MAX_POOL2D": "MAXIMUM",
}
ANCHORS = {*_CONVOLUTIONS, *_FOLDS, "ARGMAX", "AVG_POOL2D", "GATHER", "MATMUL", "RESIZE", "SCATTER"}


def counters(rank: int) -> list[str]:
    """Names the loops around an anchor that indexes its operands itself."""
    return ["n", "row", "c"] if rank == 3 else ["n", *"zyx"[5 - rank :], "c"]


def terms(anchor: Anchor) -> int:
    """Counts the values that make one element."""
    if anchor.term:
        return next(expressions.loads(anchor.term)).shape[-1]
    if anchor.op in _CONVOLUTIONS:
        shape = anchor.operands[1].shape
        return math.prod(shape[:2] if anchor.op == "DEPTHWISE_CONV2D" else shape[1:])
    return math.prod(anchor.operator.attributes.get("kernel", ()))


def reciprocal(count: int) -> tuple[int, int]:
    """Gives the multiplier and the shift by which TOSA's average divides."""
    bits = (count - 1).bit_length()
    return ((1 << 30) + 1 << bits) // count, 30 + bits


def dense_factors(anchor: Anchor) -> list[View]:
    """Gives the two operands of a product of integer matrices, if both lie densely along the axis that is summed."""
    if anchor.op != "MATMUL" or anchor.dtype == "fp32" or not isinstance(anchor.term, Elementwise):
        return []
    factors = [x for x in anchor.term.operands[:2] if isinstance(x, View) and x.strides[-1] == 1]
    return factors if len(factors) == 2 else []


def dot_product(anchor: Anchor, rows: list[str], writer: KernelWriter) -> str:
    """Spells such a product, of the rows at two addresses."""
    assert isinstance(anchor.term, Elementwise)
    arguments = [*rows, writer.parameter("length", terms(anchor))]
    if anchor.dtype == "int48":
        return f"const int64_t result = dot_halfwords({', '.join(arguments)});"
    arguments += [writer.learned("zero", _scalar(x)) for x in anchor.term.operands[2:] if isinstance(x, View)]
    return f"const int32_t result = dot_bytes({', '.join(arguments)});"


def reduction(anchor: Anchor, length: int, lines: list[str], term: str, writer: KernelWriter) -> str:
    """Spells the loop that folds a term, which `lines` compute."""
    assert anchor.term
    writer.parameters(length=length)
    dtype, values = anchor.term.dtype, {"lines": "\n".join(lines), "term": term}
    if anchor.op == "ARGMAX":
        ignores_nan = elementwise.ignores_nan(anchor.operator.attributes)
        return _render("argmax", dtype, ignores_nan=ignores_nan, **values)
    return _render("reduce", dtype, **values, **_fold(anchor, "term"))


def indexing(anchor: Anchor, writer: KernelWriter) -> str:
    """Spells an anchor that indexes its operands itself."""
    source, *others = anchor.operands
    values: dict[str, Any] = {"input": writer.pointer("input", source), "Input": C_TYPES[source.dtype]}
    if anchor.op in ("GATHER", "SCATTER"):
        writer.parameters(**{"rows": source.shape[1]} if anchor.op == "GATHER" else {"count": others[0].shape[1]})
        values |= {name: writer.pointer(name, view) for name, view in zip(("indices", "updates"), others, strict=False)}
    else:
        values["axes"] = axes = counters(len(source.shape))[1:-1]
        writer.parameters(channels=source.shape[-1], **_by_axis("input", axes, source.shape[1:-1]))
        values |= _resize(anchor, writer) if anchor.op == "RESIZE" else _window(anchor, axes, writer)
    return _render("conv" if anchor.op in ("CONV2D", "CONV3D") else anchor.op.lower(), anchor.dtype, **values)


def _render(template: str, dtype: str, **values: Any) -> str:
    return render(f"{template}.c", **values, T=C_TYPES[dtype], is_float=dtype == "fp32")


def _by_axis(name: str, axes: list[str], values: Any) -> dict[str, int]:
    return {f"{name}_{axis}": int(value) for axis, value in zip(axes, values, strict=True)}


def _scalar(view: View) -> int:
    assert view.scalar is not None
    return int(view.scalar)


def _fold(anchor: Anchor, term: str) -> dict[str, str]:
    """Gives the value that a fold starts from, and the statement that takes in one term."""
    if not (op := _FOLDS.get(anchor.op)):
        return {"start": "0", "step": f"result += {term};"}
    lowest, highest = (
        ("-INFINITY", "INFINITY") if anchor.dtype == "fp32" else elementwise.limits(anchor.dtype).split(", ")
    )
    start = {"MAXIMUM": lowest, "MINIMUM": highest, "MUL": "1", "LOGICAL_AND": "1"}.get(op, "0")
    if anchor.dtype == "fp32" and elementwise.ignores_nan(anchor.operator.attributes):
        start = "NAN"
    folded = elementwise.formula(op, anchor.dtype, [term, "result"], anchor.operator.attributes)
    return {"start": start, "step": f"result = {elementwise.converted(folded, anchor.dtype)};"}


def _window(anchor: Anchor, axes: list[str], writer: KernelWriter) -> dict[str, Any]:
    attributes, (_, *operands) = anchor.operator.attributes, anchor.operands
    writer.parameters(**_by_axis("stride", axes, attributes["stride"]))
    writer.parameters(**_by_axis("pad", axes, attributes["out_pad" if "out_pad" in attributes else "pad"][::2]))
    values: dict[str, Any] = {"is_dilated": "dilation" in attributes}
    if "dilation" in attributes:
        writer.parameters(**_by_axis("dilation", axes, attributes["dilation"]))
    if anchor.op not in _CONVOLUTIONS:
        writer.parameters(**_by_axis("kernel", axes, attributes["kernel"]))
        return values | (_fold(anchor, "pixel[c]") if anchor.op == "MAX_POOL2D" else _average(anchor, writer))
    weights, *zero_points = operands
    if anchor.op == "DEPTHWISE_CONV2D":
        writer.parameters(copies=weights.shape[3], **_by_axis("kernel", axes, weights.shape[:2]))
    else:
        writer.parameters(**_by_axis("kernel", axes, weights.shape[1:-1]))

    def product(left: str, right: str) -> str:
        def zero_point(at: int, name: str) -> str:
            return writer.learned(name, _scalar(zero_points[at]))

        return elementwise.product(left, right, zero_point, anchor.dtype)

    return values | {
        "weights": writer.pointer("weights", weights),
        "Weight": C_TYPES[weights.dtype],
        "product": product,
    }


def _average(anchor: Anchor, writer: KernelWriter) -> dict[str, Any]:
    """TOSA divides by a fixed-point reciprocal. With padding, there is one for each count of pixels."""
    if anchor.dtype == "fp32":
        return {}
    _, input_zero, output_zero = anchor.operands
    writer.learned("input_zero", _scalar(input_zero))
    writer.learned("output_zero", _scalar(output_zero))
    most = math.prod(anchor.operator.attributes["kernel"])
    counts = range(1, most + 1) if any(anchor.operator.attributes["pad"]) else [most]
    multipliers, shifts = zip(*map(reciprocal, counts), strict=True)
    values = {"limits": elementwise.limits(anchor.dtype), "counts": len(counts) > 1}
    for name, dtype, numbers in (("multiplier", "int32", multipliers), ("shift", "int8", shifts)):
        if len(counts) > 1:
            values[name] = f"{writer.pointer(name, View.constant(name, dtype, np.array(numbers)))}[count - 1]"
        else:
            values[name] = writer.parameter(name, numbers[0])
    return values


def _resize(anchor: Anchor, writer: KernelWriter) -> dict[str, Any]:
    scales, offsets = (view.values() for view in anchor.operands[1:3])
    for name, values in (("up", scales[::2]), ("down", scales[1::2]), ("offset", offsets)):
        writer.parameters(**_by_axis(name, ["y", "x"], values))
    return {"is_bilinear": anchor.operator.attributes["mode"] == ts.ResizeMode.BILINEAR}
