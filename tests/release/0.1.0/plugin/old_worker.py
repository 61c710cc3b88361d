from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

from qpipe.fixes import Fix
from qpipe.worker.backends.base import Backend, Choice, Compiled, Hooks, Plan


class Plain(Backend):
    @staticmethod
    def compile(graph, options, folder):
        return Compiled(graph, None)


class Quantizing(Backend):
    segments = True

    def quantizer(self, plan: Plan):
        assert plan.default == Choice("a8w8", True) and self.profile.traits == {"big-board"}
        return XNNPACKQuantizer().set_global(get_symmetric_quantization_config(plan.default.per_channel))

    def finish(self, module):
        print("the plugin has finished the graph")

    def partitioner(self, hooks: Hooks):
        return XnnpackPartitioner()


class Look(Fix):
    """Looks at the output."""

    name = "look"
    float_builds = True
    after = ("canonical-op",)

    def apply(self, module, context):
        yield module.graph.output_node()
