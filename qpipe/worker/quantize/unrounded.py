"""Has a float layer get a float value as it is.

A quantizer rounds every input and output of a graph, and whatever only moves data, even where the tensors on both sides
are float. A layer is kept in float because it cannot bear just that.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

from torch.fx import GraphModule, Node

from qpipe.worker.ir import floats, graphs, state
from qpipe.worker.ir.state import StateBuffer
from qpipe.worker.quantize import observers

_WIDE_INPUTS = "qpipe_wide_inputs"
StaysFloat = Callable[[Node], bool]


def keep_moves(module: GraphModule, stays_float: StaysFloat) -> None:
    """Keeps in float the moves from a float value to a float layer or a float output. It runs before the quantizer."""
    memories, exact = _exact_state(module, stays_float)
    computed = _exact(module, stays_float, ())
    wanted, size = {x for x in observers.float_ports(module).outputs if x in computed}, -1
    while size < (size := len(wanted)):  # state carries a value back to the start
        wanted.update(x for own in memories if wanted.intersection(own.reads) for x in (*own.reads, *own.values))
        for node in reversed(graphs.calls(module)):
            if stays_float(node) or (node in exact and node in wanted):
                wanted.update(node.all_input_nodes)
    floats.keep(x for x in graphs.calls(module) if x in wanted and x in exact and not stays_float(x))


def mark_wide_inputs(module: GraphModule, is_wide: Sequence[bool]) -> None:
    """Notes the inputs that get 16-bit codes after calibration, which float layers can then read unrounded."""
    module.meta[_WIDE_INPUTS] = list(is_wide)


def _exact_inputs(module: GraphModule) -> list[Node]:
    wide = itertools.compress(graphs.inputs(module), module.meta.get(_WIDE_INPUTS, ()))
    return [*observers.float_ports(module).inputs, *filter(graphs.is_float, wide)]


def _exact(module: GraphModule, stays_float: StaysFloat, given: Iterable[Node]) -> set[Node]:
    """Finds the unrounded tensors. A cast to float passes one on, as a move does."""
    casts, exact = list(filter(graphs.is_float, graphs.calls(module, "to", "type_as"))), set(given)
    while True:
        exact = floats.unrounded(module, stays_float, exact)
        if not (further := [x for x in casts if x not in exact and graphs.source(x) in exact]):
            return exact
        exact.update(further)


def _exact_state(module: GraphModule, stays_float: StaysFloat) -> tuple[list[StateBuffer], set[Node]]:
    """Finds the state that only ever gets unrounded values, such as the end of the last frame, and all those values."""
    inputs = _exact_inputs(module)
    casts = ((x, graphs.storage(graphs.source(x))) for x in graphs.calls(module, "to", "type_as") if graphs.is_float(x))
    inputs += [x for x, source in casts if source.op == "placeholder" and not graphs.is_float(source)]  # such as PCM
    memories = [*state.buffers(module).values(), *(x for x in state.feeds(module) if x.reads[0] in inputs)]
    while True:
        exact = _exact(module, stays_float, [*inputs, *(x for own in memories for x in own.reads)])
        if (kept := [own for own in memories if exact.issuperset(own.values)]) == memories:
            return memories, exact
        memories = kept


def bypass_observers(prepared: GraphModule, stays_float: StaysFloat) -> None:
    """Runs after the quantizer. Integer layers that read the same tensor keep their observer."""
    inputs, outputs = _exact_inputs(prepared), observers.float_ports(prepared).outputs
    writes = (x for x in graphs.calls(prepared) if graphs.writes_state(x) and stays_float(x))
    buffers = {graphs.storage(write).target for write in writes}
    stored = {x for x in prepared.graph.find_nodes(op="get_attr") if x.target in buffers}
    for node in graphs.calls(prepared):
        for place in (x for x in node.all_input_nodes if x.op == "call_module" and stays_float(node)):
            source = graphs.unobserved(place)
            if source in inputs or source in stored or (source.op == "call_function" and stays_float(source)):
                node.replace_input_with(place, source)
    end = prepared.graph.find_nodes(op="output")[0]  # which an observer may follow
    for place in (x for x in outputs if x.op == "call_module" and stays_float(graphs.unobserved(x))):
        end.replace_input_with(place, graphs.unobserved(place))
    for place in reversed([x for x in prepared.graph.nodes if x.op == "call_module" and x < end]):
        if not place.users:
            prepared.graph.erase_node(place)
    prepared.recompile()
