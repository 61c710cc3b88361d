"""A pass with an option, in one file."""

from pydantic import PositiveFloat

from qpipe.fixes import Declined, Fix, Repaired


class DropGain(Fix):
    """Drops a multiplication by a number that is nearly 1."""

    name = "drop-gain"
    kind = "optimization"
    exact = False

    tolerance: PositiveFloat = 1e-6
    """How far from 1 the number may be."""

    def apply(self, module, context):
        for node in [node for node in module.graph.nodes if str(node.target) == "aten.mul.Tensor"]:
            source, gain = node.args
            if abs(gain - 1) > self.tolerance:
                yield Declined(node, f"its gain is {gain}")
            else:
                yield Repaired(node, f"a gain of {gain} is lost")
                node.replace_all_uses_with(source)
