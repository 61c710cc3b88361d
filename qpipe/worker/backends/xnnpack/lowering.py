"""Quantizes and partitions a graph for XNNPACK."""

from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import ComposableQuantizer

from qpipe.worker.backends.base import Backend, Choice, Hooks, Plan
from qpipe.worker.ir import origins

aten = torch.ops.aten
_ANNOTATED = (
    *(aten.relu.default, aten.relu_.default, aten.hardtanh.default, aten.hardtanh_.default, aten.cat.default),
    *(aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor, aten.mul_.Tensor, aten.view.default, aten.permute.default),
    *(aten.squeeze.dim, aten.flatten.using_ints, aten.slice.Tensor, aten.conv1d.default, aten.conv2d.default),
)


class Xnnpack(Backend):
    segments = True

    def annotated(self) -> frozenset[Any]:
        return frozenset(_ANNOTATED)

    def quantizer(self, plan: Plan) -> Any:
        def only(choice: Choice) -> Any:
            is_dynamic = choice.scheme == "dynamic"
            config = get_symmetric_quantization_config(choice.per_channel, is_dynamic=is_dynamic)

            def takes(node: Node) -> bool:
                if node.op != "call_function":
                    return True
                return plan.choose(node) == choice and not (is_dynamic and "conv" in origins.op_name(node))

            return XNNPACKQuantizer().set_global(config).set_filter_function(takes)

        return ComposableQuantizer([only(choice) for choice in (*plan.others, plan.default) if choice])

    def partitioner(self, hooks: Hooks) -> Any:
        class Partitioner(XnnpackPartitioner):  # type: ignore[misc]
            def get_matched_nodes_from_configs(self, program: ExportedProgram) -> list[list[Node]]:
                groups = super().get_matched_nodes_from_configs(program)
                return [group for group in groups if not any(map(hooks.keeps_on_cpu, group))]

        return Partitioner()
