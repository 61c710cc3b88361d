from collections import Counter
from collections.abc import Iterator

from torch.fx import GraphModule, Node
from torch.nn import Parameter

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.rewrite import Builder, Constants


class SharedWeight(Fix):
    """Gives each call of a layer its own copy of the weights, where sharing them goes wrong.

    The quantizer, or in a float build the TOSA backend, folds the first batch norm into a weight, for all its users,
    and drops the later ones. A tower that is applied to several inputs, as in a Siamese network or a detector's head,
    then computes something else. XNNPACK miscomputes or refuses any layer that is called twice. Copies that end up
    equal are stored once.
    """

    name = "shared-weight"
    satisfies = "export-mismatch"
    float_builds = True
    after = ("batch-norm",)  # each norm that is left will be folded

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        uses, constants = Counter[int](), Constants(module)
        for node in module.graph.find_nodes(op="get_attr"):
            uses[id(graphs.attribute(module, node))] += len(node.users)
        for node in graphs.calls(module):
            folds = patterns.takes_a_norm_in(node) and any(map(patterns.is_norm, node.users))
            if not folds and (context.target.shares_weights or not _is_delegated_layer(node, context)):
                continue
            weights = {x: constants[x] for x in node.all_input_nodes[1:] if x in constants}
            # The folding also fails on anything but a parameter, such as a weight that is computed.
            if any(uses[id(x)] > 1 or (folds and not isinstance(x, Parameter)) for x in weights.values()):
                yield node
                for weight, tensor in weights.items():
                    node.replace_input_with(weight, Builder(node).parameter(tensor))


def _is_delegated_layer(node: Node, context: Context) -> bool:
    return (graphs.is_call(node, "linear") or patterns.takes_a_norm_in(node)) and not context.stays_float(node)
