"""Prints a PyTorch graph for a golden test, without weights or anything else that depends on the processor.

Each line is a tensor, with its type and what computes it. `w0` and so on are constants. Arguments that have their
default are left out, and so are scales, zero points and what kernels derive from those. An observer's number shows
which tensors share it, and its range is rounded to two digits.
"""

import re

import torch
from torch.fx import Node
from torchao.quantization.pt2e.observer import FixedQParamsObserver

from qpipe.worker.ir import floats, graphs, origins, qdq
from qpipe.worker.quantize import observers

_CALIBRATED = re.compile(r"scale|zero_point|_zp|offset|(?<!depth_)multiplier|shift|activation_m|diff_min|pad_value")
_IRRELEVANT = re.compile(r"scratch|quant_m|cudnn|kernel_sum|device|layout|pin_memory")


def listing(module, context):
    return "\n".join(_Listing(module, context).lines())


def _type(value):
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_type, value))})"
    return f"{graphs.dtype_name(value.dtype)}{list(value.shape)}" if isinstance(value, torch.Tensor) else "none"


def _rounded(number, digits):
    return float(f"{float(number):.{digits}g}") + 0.0


def _marks(node):
    marks = {
        "stays in float": floats.is_kept(node),
        "ends a table": "qpipe_function" in node.meta,
        "has an initial value": node.meta.get("et_init_buffer"),
        "delegated": node.meta.get("delegation_tag"),
    }
    return "".join(f"  // {text}" for text, holds in marks.items() if holds)


class _Listing:
    def __init__(self, module, context):
        self.module, self.context, self.state = module, context, {*graphs.written_buffers(module), *context.state}
        self.names, self.constants, self.observers = {}, {}, list(observers.groups(module))

    def lines(self):
        for node in self.module.graph.nodes:
            if node.op == "output":
                yield f"return {', '.join(map(self.operand, graphs.outputs(self.module)))}"
                return
            if not self.is_constant(node) and not graphs.is_call(node, "alloc"):
                self.names[node] = f"%{len(self.names)}"
                yield f"{self.names[node]}: {self.type(node)} = {self.definition(node)}{_marks(node)}"

    def is_constant(self, node):
        if qdq.is_conversion(node) or (node.op == "call_module" and self.is_weight(graphs.source(node))):
            return self.is_constant(graphs.source(node))
        return (node.op == "get_attr" and node.target not in self.state) or node.name in self.context.weights

    def is_weight(self, node):
        return node.op != "get_attr" or graphs.attribute(self.module, node).numel() > 1

    def type(self, node):
        node = graphs.unobserved(node)
        return _type(graphs.attribute(self.module, node) if node.op == "get_attr" else graphs.value(node))

    def definition(self, node):
        if node.op in ("placeholder", "get_attr"):
            return "state" if node.target in self.state else "input"
        if node.op == "call_module":
            return f"observe({self.operand(graphs.source(node))}, {', '.join(self.observer(node))})"
        return f"{origins.op_name(node)}({', '.join(self.arguments(node))})"

    def observer(self, place):
        observer = graphs.attribute(self.module, place)
        yield f"#{self.observers.index(observer)}"
        if isinstance(observer, FixedQParamsObserver):
            yield "fixed"
        elif observers.is_calibrated(observer) and observer.max_val.isfinite():
            scale, zero_point = observer.calculate_qparams()
            ends = observer.quant_min, observer.quant_max
            yield f"range={[_rounded((end - zero_point) * scale, 2) for end in ends]}"
        elif observers.is_calibrated(observer):
            yield f"eps={_rounded(observer.eps, 1)}"
        if bounds := observers.bounds(place):
            yield f"within={list(bounds)}"

    def arguments(self, node):
        if qdq.is_conversion(node) or not graphs.schema(node):
            yield from map(self.operand, node.args[:1] if qdq.is_conversion(node) else node.args)
            return
        is_quantized = getattr(graphs.value(node), "dtype", None) == torch.int8
        defaults = {x.name: x.default_value for x in graphs.schema(node).arguments}
        for name, value in graphs.arguments(node).items():
            if value == defaults[name] or _IRRELEVANT.search(name) or (is_quantized and _CALIBRATED.search(name)):
                continue
            text = self.operand(value)
            if is_quantized and name in ("min", "max", "value") and isinstance(value, int):
                text = "<int8>"
            yield text if isinstance(value, Node) else f"{name}={text}"

    def operand(self, value):
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.operand, value))}]"
        if isinstance(value, float) and value != _rounded(value, 3):
            return "<float>"
        if not isinstance(value, Node):
            return str(value).removeprefix("torch.")
        if value in self.names:
            return self.names[value]
        while value.all_input_nodes:
            value = graphs.source(value)
        return f"w{self.constants.setdefault(value.target, len(self.constants))}:{self.type(value)}"
