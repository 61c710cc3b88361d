"""Lowers a graph to TOSA with Arm's quantizer and partitioner. Ethos-U and VGF build on this."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from executorch.backends.arm._passes import (
    EnsureUniqueOutputNodesPass,
    FoldAndAnnotateQParamsPass,
    RewriteConvPass,
    arm_pass_manager,
)
from executorch.backends.arm.quantizer import arm_quantizer
from executorch.backends.arm.quantizer.quantizer_support import TOSA_QUANTIZER_SUPPORT_DICT
from executorch.backends.arm.tosa import partitioner as tosa_partitioner
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.exir import EdgeProgramManager
from executorch.exir.pass_base import ExportPass
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.operator_support import create_op_support

from qpipe.worker.backends.arm_quantizers import Finder, known_to
from qpipe.worker.backends.base import Backend, Choice, Hooks, Plan, Programs
from qpipe.worker.backends.tosa import mutable_buffers, rounding, tables, widths
from qpipe.worker.ir import graphs, origins


def _config(choice: Choice | None) -> Any:
    if choice is None:
        return None
    if choice.scheme == "a16w8":
        return arm_quantizer.get_symmetric_a16w8_quantization_config(choice.per_channel)
    # Weights get fewer bits later. ExecuTorch's own a8w4 gives a transposed convolution its scales by input channel.
    return arm_quantizer.get_symmetric_quantization_config(choice.per_channel)


class Tosa(Backend):
    delegate = "TOSABackend"
    quantizer_class: Any = arm_quantizer.TOSAQuantizer
    partitioner_class: Any = tosa_partitioner.TOSAPartitioner

    def compile_spec(self) -> Any:
        return TosaCompileSpec(self.profile.tosa)

    def stopping_at_tosa(self) -> AbstractContextManager[object]:
        """While this is entered, a delegate's payload is its TOSA graph."""
        return nullcontext()

    def annotated(self) -> frozenset[Any]:
        return known_to(TOSA_QUANTIZER_SUPPORT_DICT)

    def quantizer(self, plan: Plan) -> Any:
        quantizer = self.quantizer_class(self.compile_spec())
        quantizer.transform_for_annotation = mutable_buffers.respected(quantizer.transform_for_annotation)
        quantizer.set_global(_config(plan.default))
        for choice in plan.others:
            quantizer.set_node_finder(_config(choice), Finder(plan, choice))
        if plan.io == "uint8":
            quantizer.set_io(arm_quantizer.get_uint8_io_quantization_config())
        elif plan.io != "float":
            quantizer.set_io(_config(Choice("a16w8" if plan.io == "int16" else "a8w8", plan.default.per_channel)))
        return quantizer

    def partitioner(self, hooks: Hooks) -> Any:
        compile_spec = self.compile_spec()
        # Private. Upstream's flow shares one compile spec with the quantizer, which fills this in as a side effect.
        compile_spec._get_pass_pipeline_config()
        return self.partitioner_class(compile_spec, [create_op_support(lambda _, node: not hooks.keeps_on_cpu(node))])

    def lower(self, program: Programs, hooks: Hooks) -> EdgeProgramManager:
        # The partitioner makes its own reporter, and only logs what it reports.
        class Reporter(tosa_partitioner.WhyNoPartitionReporter):  # type: ignore[misc]
            def report_reject(self, node: Node, reason: str) -> None:
                hooks.refusals.setdefault(node, reason)
                super().report_reject(node, reason)

        def note_names(module: GraphModule) -> bool:
            known = {node.name: origins.nearest(node) for node in graphs.calls(module)}
            hooks.tensor_names.append({name: origin.node for name, origin in known.items() if origin})
            return False

        rounded, pools = (rounding.twice(), [rounding.average_codes]) if hooks.rounds_twice else (nullcontext(), [])
        arm_pass_manager.register_pass_insertions_after(
            FoldAndAnnotateQParamsPass, [widths.DeclareWidths(), *map(_Callback, pools)]
        )
        arm_pass_manager.register_pass_insertions_after(
            RewriteConvPass, [*map(_Callback, (widths.remove_casts, hooks.tosa))]
        )
        arm_pass_manager.register_pass_insertions_after(EnsureUniqueOutputNodesPass, [_Callback(note_names)])
        try:
            reporting = mock.patch.object(tosa_partitioner, "WhyNoPartitionReporter", Reporter)
            with self.stopping_at_tosa(), reporting, tables.filled(), rounded:
                lowered = super().lower(program, hooks)
        finally:
            arm_pass_manager.clear_registered_pass_insertions()
        for method in lowered.methods:
            tables.require_delegated(lowered.exported_program(method).graph_module)
        return lowered


class _Callback(ExportPass):  # type: ignore[misc]
    def __init__(self, function: Callable[[GraphModule], bool]) -> None:
        super().__init__()
        self.function = function

    def call(self, module: GraphModule) -> PassResult:
        return PassResult(module, self.function(module))
