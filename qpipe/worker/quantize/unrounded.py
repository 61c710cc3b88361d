"""Has a float layer get a float value as it is.

A quantizer rounds every input and output of a graph, and whatever only moves data, even where the tensors on both sides
are float. A layer is kept in float because it cannot bear just that.
"""

from collections.abc import Callable

from torch.fx import GraphModule, Node

from qpipe.worker.ir import floats, graphs
from qpipe.worker.quantize import observers

StaysFloat = Callable[[Node], bool]


def keep_moves(module: GraphModule, stays_float: StaysFloat) -> None:
    """Keeps in float the moves from a float value to a float layer or a float output. It runs before the quantizer."""
    exact = floats.unrounded(module, stays_float, observers.float_ports(module).inputs)
    computed = floats.unrounded(module, stays_float, ())
    wanted = {x for x in observers.float_ports(module).outputs if x in computed}
    for node in reversed(graphs.calls(module)):
        if stays_float(node) or (node in exact and node in wanted):
            wanted.update(node.all_input_nodes)
    floats.keep(x for x in graphs.calls(module) if x in wanted and x in exact and not stays_float(x))


def bypass_observers(prepared: GraphModule, stays_float: StaysFloat) -> None:
    """Runs after the quantizer. Integer layers that read the same tensor keep their observer."""
    ports = observers.float_ports(prepared)
    for node in graphs.calls(prepared):
        for place in (x for x in node.all_input_nodes if x.op == "call_module" and stays_float(node)):
            source = graphs.unobserved(place)
            if source in ports.inputs or (source.op == "call_function" and stays_float(source)):
                node.replace_input_with(place, source)
    end = prepared.graph.find_nodes(op="output")[0]  # which an observer may follow
    for place in (x for x in ports.outputs if x.op == "call_module" and stays_float(graphs.unobserved(x))):
        end.replace_input_with(place, graphs.unobserved(place))
    for place in reversed([x for x in prepared.graph.nodes if x.op == "call_module" and x < end]):
        if not place.users:
            prepared.graph.erase_node(place)
    prepared.recompile()
