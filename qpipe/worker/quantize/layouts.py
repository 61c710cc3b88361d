"""Moves the channels of inputs and outputs to the end.

Each gets a transpose to or from the model's order. It lies among the codes, next to the first or the last layer, where
it cancels with the one that a backend needs for a convolution.
"""

import torch
from torch.fx import GraphModule, Node

from qpipe.facts.interface import Ports
from qpipe.worker.ir import floats, graphs, patterns, qdq, rewrite
from qpipe.worker.toolchain import private


def apply(module: GraphModule, ports: Ports) -> bool:
    """Adds the transposes, and tells whether any port needed one."""
    for node, port in zip(module.graph.find_nodes(op="placeholder"), ports.inputs, strict=True):
        if port.layout:
            _take(module, node, len(port.shape))
    results = zip(graphs.outputs(module), ports.outputs, strict=True)
    graphs.set_outputs(module, [_give(module, node) if port.layout else node for node, port in results])
    module.graph.eliminate_dead_code()
    module.recompile()
    return any(port.layout for side in ports for port in side)


def _take(module: GraphModule, node: Node, rank: int) -> None:
    with private.fake_mode(module.graph):
        node.meta["val"] = torch.empty(graphs.value(node).movedim(1, -1).shape, dtype=graphs.value(node).dtype)
    node.meta.pop("tensor_meta", None)
    chain = [node]
    while len(chain[-1].users) == 1 and qdq.has_encoding(user := next(iter(chain[-1].users))):
        chain.append(user)
    if qdq.is_dequantize(chain[-1]):
        chain.pop()
    rewrite.refresh_values(module, chain[1:])
    if users := list(chain[-1].users):
        is_coded = all(qdq.is_dequantize(x) and qdq.has_encoding(x) for x in users)
        build = rewrite.Builder(min(users), like=node)
        turned = transposed(build, chain[-1], [0, rank - 1, *range(1, rank - 1)], users[0] if is_coded else None)
        for user in users:
            user.replace_input_with(chain[-1], turned)


def _give(module: GraphModule, result: Node) -> Node:
    """The conversions after the transpose are made anew, since other outputs may share them."""
    chain = [result]
    while qdq.has_encoding(chain[0]) and qdq.has_encoding(graphs.source(chain[0])):
        chain.insert(0, graphs.source(chain[0]))
    if qdq.is_dequantize(chain[0]):
        chain = chain[1:] or chain
    source, *conversions = chain
    build = rewrite.Builder(module.graph.output_node(), like=source)
    order = [0, *range(2, len(graphs.shape(source))), 1]
    result = transposed(build, source, order, source if qdq.is_quantize(source) and qdq.has_encoding(source) else None)
    if floats.is_kept(source):
        floats.keep(build.made)
    for conversion in conversions:
        result = build(conversion.target, result, *conversion.args[1:])
    return result


def transposed(build: rewrite.Builder, node: Node, order: list[int], conversion: Node | None) -> Node:
    """Transposes real values, or codes with the encoding of a Q or a DQ."""
    aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
    if not conversion:
        return build(aten.contiguous.default, build(aten.permute.default, node, order))
    encoding = conversion.args[1:6]
    turned = build(aten.permute.default, build(decomposed.dequantize_per_tensor.default, node, *encoding), order)
    patterns.annotate(turned)
    return build(decomposed.quantize_per_tensor.default, turned, *encoding)
