from collections.abc import Iterator

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FixedQParamsObserver

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import observers


class FixedScale(Fix):
    """Keeps softmax's fixed scale from spreading to what it is concatenated with.

    The softmax kernel always gives a range of 0 to 1. `cat` and the like share one range among all their tensors, so
    the others are clipped to it. They get a calibrated range instead, and the probabilities are requantized to that.
    """

    name = "fixed-scale"
    point = "prepared"
    satisfies = "saturation"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for observer, places in observers.groups(module).items():
            if not isinstance(observer, FixedQParamsObserver):
                continue
            # Where values enter the group: from an operator that needs the fixed scale, or from one that does not.
            entries = [place for place in places if not _only_passes_on(graphs.source(place), places)]
            owners = [place for place in entries if graphs.is_call(graphs.source(place), "softmax")]
            if not owners or len(owners) == len(entries):
                continue
            shared = observers.like(module)
            for place in places:
                if place in owners:
                    yield graphs.source(place)
                    users = list(place.users)
                    requantized = Builder(place.next).observe(place, shared)
                    for user in users:
                        user.replace_input_with(place, requantized)
                else:
                    module.add_module(str(place.target), shared)


def _only_passes_on(node: Node, places: list[Node]) -> bool:
    if graphs.is_call(node, "getitem"):
        return _only_passes_on(graphs.source(node), places)
    return (
        node.op == "call_function"
        and not graphs.is_call(node, "softmax")
        and any(x in places for x in node.all_input_nodes)
    )
