"""Finds where a NaN or an infinity in a graph's outputs comes from."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from qpipe.facts.numerics import NotFinite
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, origins


class _Watching(Interpreter):
    """Notes each result at once, since a later call may overwrite it."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.nan: dict[Node, bool] = {}
        self.infinite: dict[Node, bool] = {}

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        self.nan[n] = any(x.isnan().any() for x in eager.tensors(result))
        self.infinite[n] = any(x.isinf().any() for x in eager.tensors(result))
        return result


def first(module: GraphModule, samples: Series, results: Iterable[eager.Sample], role: str) -> NotFinite | None:
    """Traces the first value that is not finite in `results`, which are the module's outputs for the samples."""
    index = next((at for at, outputs in enumerate(results) if not all(x.isfinite().all() for x in outputs)), None)
    if index is None:
        return None
    watching = _Watching(module)
    for _ in eager.run(module, islice(samples, index + 1), watching.run):  # all of them, for the state
        pass
    # An infinity may be meant, as in a mask. So the trail of a NaN is followed first.
    node = module.graph.output_node()
    for trail in (watching.nan, watching.infinite):
        while sources := [x for x in node.all_input_nodes if trail[x]]:
            node = min(sources)
    value = "NaN" if watching.nan[node] else "infinity"
    return NotFinite(tensor=graphs.described(node), value=value, role=role, sample=index, origin=origins.nearest(node))
