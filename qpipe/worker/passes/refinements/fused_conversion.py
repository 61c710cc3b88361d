from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import clusters, observers
from qpipe.worker.quantize.clusters import Cluster


class FusedConversion(Fix):
    """Has a layer write 8 or 16 bits as its readers take them, so that no conversion follows it.

    A convolution, a product or a sum ends in a rescale, which can give either width. An 8-bit layer before a 16-bit one
    then loses nothing to rounding. If a tensor's readers differ, it has 16 bits, and is converted for the others.
    """

    name = "fused-conversion"
    kind = "refinement"
    point = "prepared"
    requires = ("tosa-delegate",)
    satisfies = "quantization-error"
    after = ("state-read",)
    before = ("clamped-range",)  # which narrows the range of whatever observer a tensor then has

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        ports, needless = observers.at_coded_ports(module), list[Node]()
        for cluster in clusters.find(module):
            is_free = ports.isdisjoint(cluster.places) and all(map(clusters.writes_any_width, cluster.makers))
            if is_free and cluster.makers and (wanted := _wanted_observer(module, cluster)):
                yield cluster.makers[0]
                needless += (x for _, x in cluster.readings if clusters.rounding_at(module, x) is wanted)
                _adopt(module, cluster, wanted)
        for place in needless:
            observers.bypass(place)


def _wanted_observer(module: GraphModule, cluster: Cluster) -> Any:
    """Finds the observer of the other width that the tensor's readers have, if the tensor should take it over."""
    own, readers = cluster.rounding, [clusters.rounding_at(module, user) for _, user in cluster.readings]
    if not observers.is_calibrated(own) or not readers:
        return None
    others = [x for x in readers if observers.is_calibrated(x) and {x.dtype, own.dtype} == {torch.int8, torch.int16}]
    if own.dtype == torch.int8:
        return next(iter(others), None)
    return others[0] if others and all(x is others[0] for x in readers) else None


def _adopt(module: GraphModule, cluster: Cluster, wanted: Any) -> None:
    converted: dict[Node, Node] = {}
    for place, user in cluster.readings:
        if user.op != "call_module":  # it keeps the old observer, from which its bias takes its scale
            converted[place] = converted.get(place) or Builder(place.next).observe(place, cluster.rounding)
            user.replace_input_with(place, converted[place])
    for place in cluster.places:
        module.add_module(str(place.target), wanted)
