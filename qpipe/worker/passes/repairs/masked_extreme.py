import re
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix, Repaired
from qpipe.worker.ir import eager, graphs, patterns
from qpipe.worker.ir.origins import op_name
from qpipe.worker.ir.rewrite import Constants
from qpipe.worker.passes.repairs import _masks

_MAXIMA = re.compile(r"a?max|maximum|(adaptive_)?max_pool\dd")
_MINIMA = re.compile(r"a?min|minimum")


class MaskedExtreme(Fix):
    """Makes a mask before a maximum or a max pool just low enough to work, and one before a minimum just high enough.

    Filling or padding with -inf or -1e9 takes the whole quantized range, so every real value rounds to the same
    integer. The least value of the calibration samples does the same, and costs no range. A mask that is added has to
    be as large as their whole range. The change is kept only if it leaves the model's results as they were.
    """

    name = "masked-extreme"
    requires = ("integer-only",)
    satisfies = "quantization-error"
    exact = False
    after = ("large-mask",)
    before = ("computed-weight",)  # while a mask is still a constant of its own

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired | Declined]:
        readers = [node for node in graphs.calls(module) if _sign(node) and not context.stays_float(node)]
        constants = Constants(module)
        for reader in readers:
            if not (masks := list(_masks.find(reader, constants, _sign(reader)))):
                continue
            exact, arguments = eager.revealing(module, graphs.outputs(module)), {x: x.args for x, _ in masks}
            setters = [_masks.setter(*mask, constants) for mask in masks]
            for set_depth in setters:
                set_depth(0)
            depth = _depth(module, reader, _is_added(list(arguments), _masks.carriers(reader, constants)), context)
            for set_depth in setters:
                set_depth(depth)
            if _are_alike(exact, eager.revealing(module, graphs.outputs(module)), context):
                yield from (Repaired(node, f"the mask is now {_sign(reader) * depth:.3g}") for node in arguments)
                constants = Constants(module)
                continue
            for node, original in arguments.items():
                node.args = original
                yield Declined(node, "its large value shows in the model's results")


def _sign(node: Node) -> int:
    """Gives the sign of the values that a call passes over, or 0 if it has none or if its indices are used."""
    if not graphs.is_float(node) or patterns.gives_indices(node):
        return 0
    if graphs.is_call(node, "topk"):
        return -1 if graphs.arguments(node)["largest"] else 1
    return -1 if _MAXIMA.fullmatch(op_name(node)) else 1 if _MINIMA.fullmatch(op_name(node)) else 0


def _is_added(masked: list[Node], carriers: list[Node]) -> bool:
    later = (x for node in masked for x in graphs.reachable(node, lambda y: [z for z in y.users if z in carriers]))
    return any(graphs.is_call(x, "add", "sub", "rsub", "baddbmm") for x in later)


def _depth(module: GraphModule, reader: Node, is_added: bool, context: Context) -> float:
    """Measures what a reader gets while its masks are zero."""
    results = eager.run(eager.revealing(module, reader.all_input_nodes), context.samples())
    ends = torch.stack([end for operands in results for x in operands for end in (_sign(reader) * x).aminmax()])
    return float(ends.max() - ends.min() if is_added else ends.max().clamp(min=0))


def _are_alike(first: GraphModule, second: GraphModule, context: Context) -> bool:
    runs = (eager.run(module, context.samples()) for module in (first, second))
    pairs = (pair for results in zip(*runs, strict=True) for pair in zip(*results, strict=True))
    return all(torch.allclose(old, new, equal_nan=True) for old, new in pairs)
