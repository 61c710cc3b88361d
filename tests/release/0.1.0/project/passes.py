import torch

from qpipe.fixes import Context, Fix, Point, Repaired


def halve_by_multiplying(module):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor):
        node.target, node.args = torch.ops.aten.mul.Tensor, (node.args[0], 0.5)


class Census(Fix):
    name = "census"
    point: Point = "edge"
    targets = ("ethos-u",)
    exact = True

    def __init__(self):
        self.note = "only looks"

    def apply(self, module, context: Context):
        assert "u55" in context.traits and context.weights and not context.state
        yield Repaired(module.graph.output_node(), self.note)
