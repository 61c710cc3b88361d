import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from qpipe.facts.operators import CHOICES, COMPARISONS, PICKS
from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, moves, origins, patterns, qdq
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten
_ALWAYS_ON_CPU = ("argmin", "topk")
_AFTER_A_CHOICE = ("slice", "select", "reshape", "view", "flatten", "squeeze", "unsqueeze", "expand", "permute")


class ChoiceOnCodes(Fix):
    """Runs `argmax`, `topk`, a comparison or an access by index on the quantized integers, where only the CPU has it.

    Quantizing keeps the order of values, so the result is the same, and firmware needs no float kernel for it. A number
    that a tensor is compared with is quantized too; ExecuTorch's Cortex-M backend would leave it as it is.
    """

    name = "choice-on-codes"
    kind = "lowering"
    point = "converted"
    requires = ("microcontroller",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        names = CHOICES if context.target.chooses_on_cpu else _ALWAYS_ON_CPU
        picks = PICKS if "where" in context.target.lacks else ()
        for node in graphs.calls(module, *names, *picks):
            source = next(filter(graphs.is_float, node.all_input_nodes), None)
            if not (source and qdq.is_dequantize(source) and qdq.has_encoding(source)) or context.stays_float(node):
                continue
            if graphs.is_call(node, *PICKS) and not _only_picks(node):
                continue
            build = Builder(node)
            if origins.op_name(node) in COMPARISONS:
                result = None if _is_within_a_table(node) else _compared(node, build)
            else:
                result = _picked(node, build)
            if result:
                yield node
                build.replace(result)
                for values in list(filter(qdq.is_dequantize, build.made)):
                    _hoist(graphs.source(values), module)
                    _keep_codes(values)


def _only_picks(node: Node) -> bool:
    is_a_write = graphs.is_call(node, "index_put", "index_copy")
    return patterns.is_annotated(node) and not graphs.mutates(node) and (not is_a_write or moves.places_values(node))


def _is_within_a_table(mask: Node) -> bool:
    """The quantizer has not seen a comparison that is part of a lookup table, and so has left no mark on it."""
    return "custom" not in mask.meta


def _keep_codes(values: Node) -> None:
    """Puts a DQ after the data movement that follows it, which the quantizers leave in float behind a `topk`."""
    for move in list(values.users):
        if graphs.is_call(move, *_AFTER_A_CHOICE) and not patterns.is_annotated(move):
            build = Builder(move)
            codes = build(move.target, graphs.source(values), *move.args[1:], **move.kwargs)
            build.replace(moved := build.dequantize(codes, qdq.encoding(values)))
            _keep_codes(moved)
    _give_out_directly(values)


def _give_out_directly(values: Node) -> None:
    """Makes quantized values the output themselves. Rounding them again would be a delegate of its own."""
    for quantize in list(filter(qdq.is_quantize, values.users)):
        for rounded in quantize.users:
            values.graph.output_node().replace_input_with(rounded, values)


def _hoist(codes: Node, module: GraphModule) -> None:
    """Moves what depends on integer inputs alone to the start, where it does not cut a delegate's partition in two."""
    needed = sorted(node for node in graphs.reachable(codes, lambda x: x.all_input_nodes) if node.op != "placeholder")
    written = graphs.written_buffers(module)
    if any(graphs.is_float(x) or graphs.mutates(x) or x.target in written or qdq.is_conversion(x) for x in needed):
        return
    start = module.graph.find_nodes(op="placeholder")[-1]
    for node in reversed(needed):
        if start.next is not node:
            start.append(node)
    for node in (x for x in needed if graphs.is_call(x, "full", "arange")):  # each would be a partition of its own
        build = Builder(node)
        build.replace(build.constant(Constants(module)[node]))


def _picked(node: Node, build: Builder) -> Any:
    operands = list(filter(graphs.is_float, node.all_input_nodes))
    encodings = {qdq.encoding(x) if qdq.is_dequantize(x) and qdq.has_encoding(x) else None for x in operands}
    if len(encodings) > 1 or not (encoding := encodings.pop()):
        return None
    if graphs.is_call(node, "gather") and graphs.value(index := graphs.arguments(node)["index"]).dtype != torch.int64:
        # Arm's quantizer has narrowed the index, and the portable kernel takes only this type.
        node.replace_input_with(index, build(aten.to.dtype, index, torch.int64))
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: graphs.source(x) if x in operands else x)
    result = build(node.target, *args, **kwargs)
    if graphs.is_call(node, "topk"):
        return [build.dequantize(build(operator.getitem, result, 0), encoding), build(operator.getitem, result, 1)]
    return build.dequantize(result, encoding) if graphs.is_float(node) else result


def _compared(node: Node, build: Builder) -> Node | None:
    name, source = origins.op_name(node), graphs.source(node)
    codes, encoding = graphs.source(source), qdq.encoding(source)
    other: Any = node.args[1]
    if isinstance(other, Node):
        is_alike = qdq.has_encoding(other) and qdq.is_dequantize(other) and qdq.encoding(other) == encoding
        return build(node.target, codes, graphs.source(other)) if is_alike else None
    every = torch.arange(encoding.lowest, encoding.highest + 1)
    holds = getattr(torch, name)(encoding.decode(every), other)
    if name in ("eq", "ne") and holds.any() and not holds.all():
        code = every[holds == (name == "eq")][0]
    elif not holds.any():
        name, code = "lt", every[0]
    elif holds[-1]:
        name, code = "ge", every[holds][0]
    else:
        name, code = "le", every[holds][-1]
    # As a tensor, so that `kernel-dtype` can tell it from a real number.
    return build(getattr(aten, name).Tensor, codes, build.constant(code.to(encoding.dtype).view(1)))
