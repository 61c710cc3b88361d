"""Measures each layer's share of the quantization error."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.analysis import scoring
from qpipe.worker.analysis.losses import Experiments, Suspect
from qpipe.worker.ir import eager, graphs, origins, qdq
from qpipe.worker.quantize import observers
from qpipe.worker.quantize.simulation import Values


def call_ids(module: GraphModule) -> dict[Node, str]:
    """Maps each node to its call in the exported graph. Inputs go by position, since passes rename them."""
    inputs = {node: f"input {index}" for index, node in enumerate(graphs.inputs(module))}
    work = (node for node in graphs.calls(module) if not qdq.is_conversion(node))
    return inputs | {node: origin.node for node in work if (origin := origins.of(node))}


def results_by_call(quantized: GraphModule) -> dict[str, Node]:
    """Maps each call whose result is quantized to its Q. A decomposed call has several, and the last counts."""
    ids = call_ids(quantized)
    return {ids[graphs.source(x)]: x for x in eager.activation_quantizers(quantized) if graphs.source(x) in ids}


def alone_db(experiments: Experiments, suspects: Iterable[Suspect]) -> float:
    """Measures at the model's outputs, since what a layer loses may matter only further on."""
    return min(meter.db for meter in experiments.errors(suspects))


def accumulated_db(experiments: Experiments, places: Mapping[Node, str]) -> dict[str, float]:
    """Compares the tensors at some places with everything rounded, and with nothing. The result goes by their names."""
    exact, meters = {place: list[Tensor]() for place in places}, {name: scoring.Sqnr() for name in places.values()}

    def value(place: Node, values: Values) -> Tensor:
        result: Tensor = values[place]  # whose range may leave out what a later clamp drops
        return result.clamp(*observers.bounds(place) or (-graphs.INFINITY, graphs.INFINITY))

    def keep(node: Node, values: Values) -> None:
        if node in places:
            exact[node].append(value(node, values))

    def compare(node: Node, values: Values) -> None:
        if node in places:
            meters[places[node]].add(exact[node].pop(0), value(node, values))

    experiments.run([], keep)
    experiments.run(experiments.suspects, compare)
    return {name: meter.db for name, meter in meters.items()}
