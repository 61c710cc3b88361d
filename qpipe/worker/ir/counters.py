"""Finds the real numbers that a graph computes from its integer state, such as `sin(position * frequency)`."""

from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, pointwise


def reals(module: GraphModule) -> dict[Node, str]:
    """Gives the arithmetic on a counter, and what follows from that alone, each with the name of its buffer."""
    fixed, written = graphs.constants(module), graphs.written_buffers(module)
    buffers = (x for x in module.graph.find_nodes(op="get_attr") if x.target in written)
    counts, found = {x: str(x.target) for x in buffers if graphs.is_whole(x)}, dict[Node, str]()
    for node in graphs.calls(module) if counts else ():
        operands = [x for x in node.all_input_nodes if x not in fixed]
        if not (buffer := next(filter(None, (counts.get(x) or found.get(x) for x in operands)), None)):
            continue
        reads_a_count, reads_reals = any(x in counts for x in operands), all(x in found for x in operands)
        if graphs.is_whole(node):
            counts[node] = buffer
        elif not graphs.is_float(node) or graphs.writes_state(node):
            continue
        elif reads_reals or (reads_a_count and pointwise.is_elementwise(node)):
            if pointwise.is_elementwise(node) or graphs.moves_data(node):
                found[node] = buffer
            if reads_a_count and (graphs.is_call(node, "to", "type_as") or graphs.moves_data(node)):
                counts[node] = buffer
    return found


def last_reals(module: GraphModule) -> dict[Node, str]:
    """Gives those that the rest of the model reads, and so get a range."""
    found = reals(module)
    return {
        node: buffer
        for node, buffer in found.items()
        if any(user not in found and not graphs.is_whole(user) for user in graphs.users(node))
    }
