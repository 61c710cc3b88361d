"""Finds the patterns that more than one pass or check looks for."""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.rewrite import Constants

Bounds = tuple[float, float]

WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")


def unfused_activations(module: GraphModule) -> Iterator[tuple[Node, Node]]:
    """Yields each clamp that has no Q before it and whose Q does not do the clamping, with that Q.

    Backends fold such a clamp into the operator before it, trusting the output's range to do its work.
    """
    for node in graphs.calls(module):
        bounds = graphs.clamp_bounds(node)
        if not bounds or not graphs.is_float(node) or not _computes_on_codes(graphs.source(node)):
            continue
        for quantize in (user for user in node.users if qdq.is_quantize(user) and qdq.has_encoding(user)):
            codes = qdq.encoding(quantize)
            (low, high), half_step = codes.range, codes.scale / 2
            if low < bounds[0] - half_step or high > bounds[1] + half_step:
                yield node, quantize
                break


def _computes_on_codes(node: Node) -> bool:
    inputs = [x for x in node.all_input_nodes if graphs.is_float(x) and x.op != "get_attr"]
    # Max pooling keeps its input's scale, and its kernel takes the bounds.
    computes = node.op == "call_function" and not graphs.is_call(node, "max_pool2d", "getitem")
    return computes and bool(inputs) and all(map(qdq.is_dequantize, inputs))


def is_norm(node: Node) -> bool:
    return graphs.is_call(node, "batch_norm", "native_batch_norm_legit_no_training")


def frozen_norm(node: Node, constants: Constants) -> tuple[Tensor, Tensor] | None:
    """Gives the gain and the offset that a batch norm amounts to, if its statistics are constants."""
    given = graphs.arguments(node)
    parameters = [given[key] for key in ("weight", "bias", "running_mean", "running_var")]
    if given.get("training") or not all(parameters[2:]) or not all(x in constants for x in parameters if x):
        return None
    weight, bias, mean, variance = (x and constants[x] for x in parameters)
    gain = (1 if weight is None else weight) / (variance + given["eps"]).sqrt()
    return gain, (0 if bias is None else bias) - mean * gain


def takes_a_norm_in(node: Node) -> bool:
    """Tells whether `prepare_pt2e` folds a batch norm of this result into the layer's weights. It does so unasked."""
    if graphs.is_call(node, "linear"):
        return len(graphs.shape(node)) == 2
    return graphs.is_call(node, "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")


def is_constant_pad(node: Node) -> bool:
    is_pad = graphs.is_call(node, "pad", "constant_pad_nd")
    return is_pad and graphs.arguments(node).get("mode", "constant") == "constant"


def gives_indices(pool: Node) -> bool:
    return any(graphs.is_call(user, "getitem") and user.args[1] == 1 and user.users for user in pool.users)


def is_annotated(node: Node) -> bool:
    """Tells whether one of Arm's quantizers took the node. A Q and a DQ around it may be just its neighbours'."""
    return bool(node.meta.get("custom", {}).get("_arm_annotation_info", {}).get("quantized"))


def annotate(node: Node) -> None:
    """Marks a node as quantized, or Arm's backends would leave it in float."""
    node.meta["custom"] = {"_arm_annotation_info": {"quantized": True}}


def float_islands(module: GraphModule, stays_float: Callable[[Node], bool]) -> Iterator[Node]:
    """Yields the calls that move float data, where only Q, DQ and the program's inputs and outputs surround them."""
    fixed = graphs.constants(module)

    def is_quantized(node: Node) -> bool:
        return is_annotated(graphs.source(node) if graphs.is_call(node, "getitem") else node)

    moves = [node for node in graphs.calls(module) if graphs.moves_data(node) and graphs.is_float(node)]
    floating = {node for node in moves if node not in fixed and not graphs.mutates(node) and not is_quantized(node)}

    def neighbours(node: Node) -> list[Node]:
        return [*filter(graphs.is_float, node.all_input_nodes), *node.users] if node in floating else []

    for node in moves:
        # A view of a float buffer costs nothing, and the buffer has to be converted in any case.
        is_free = graphs.is_call(node, "view") and graphs.source(node).op == "get_attr"
        if node in floating and not graphs.is_call(node, "getitem") and not is_free:
            around = [other for other in graphs.reachable(node, neighbours) if other not in fixed]
            edges = [other for other in around if other not in floating and other.op == "call_function"]
            if edges and all(map(qdq.is_conversion, edges)) and not any(map(stays_float, around)):
                yield node


def readers(tensor: Node) -> list[Node]:
    """Lists the calls that compute with a tensor's values, past all that only move, round or max-pool them."""

    def passes_on(node: Node) -> bool:
        moves = graphs.moves_data(node) and not graphs.mutates(node)
        return (
            node is tensor
            or moves
            or node.op == "call_module"
            or qdq.is_conversion(node)
            or graphs.is_call(node, "max_pool1d", "max_pool2d")
        )

    return [x for x in graphs.reachable(tensor, lambda x: list(x.users) if passes_on(x) else []) if not passes_on(x)]


def bounds_that_matter(tensor: Node, of: Callable[[Node], Bounds | None] = graphs.clamp_bounds) -> Bounds | None:
    """Gives the bounds beyond which all its readers clamp a tensor anyway."""
    bounds = list(map(of, readers(tensor)))
    known = [pair for pair in bounds if pair]
    if not known or len(known) < len(bounds):
        return None
    return min(low for low, _ in known), max(high for _, high in known)
