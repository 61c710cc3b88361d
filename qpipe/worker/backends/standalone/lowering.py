"""Lowers a graph to TOSA, integer and float layers alike, for the generator to compile."""

from pathlib import Path
from typing import Any

import torch
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import create_op_support

from qpipe.facts.firmware import EmulationFacts
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import Emulate, Generate
from qpipe.worker.backends.base import SourceBackend
from qpipe.worker.backends.tosa import Tosa
from qpipe.worker.ir import graphs, patterns, qdq


class _Partitioner(TOSAPartitioner):  # type: ignore[misc]
    """Leaves to portable.py what Arm's passes do badly.

    They spell a conversion to or from float with a dozen float operators, and fail on int64 values that vary.
    """

    def __init__(self, compile_spec: Any, checks: list[Any]) -> None:
        super().__init__(compile_spec, [*checks, create_op_support(lambda _, node: self._takes(node))])

    def partition(self, exported_program: ExportedProgram) -> Any:
        signature, self._varying = exported_program.graph_signature, set[Node]()
        state = (
            name
            for name, buffer in signature.inputs_to_buffers.items()
            if buffer in signature.buffers_to_mutate.values()
        )
        names = {*signature.user_inputs, *state}
        for node in exported_program.graph.nodes:
            if node.name in names or not self._varying.isdisjoint(node.all_input_nodes):
                self._varying.add(node)
        return super().partition(exported_program)

    def _takes(self, node: Node) -> bool:
        if qdq.is_quantize(node):
            return _holds_codes(graphs.source(node))
        if qdq.is_dequantize(node):
            return all(map(_holds_codes, node.users))
        # A constant that two partitions share would be an input of each.
        values = (
            graphs.value(operand)
            for operand in node.all_input_nodes
            if operand in self._varying or len(operand.users) > 1
        )
        result = [graphs.value(node)] if node in self._varying and not graphs.is_call(node, "argmax") else []
        return not any(isinstance(x, Tensor) and x.dtype == torch.int64 for x in (*values, *result))


class Standalone(Tosa, SourceBackend):
    partitioner_class = _Partitioner

    def weight_bytes(self, codes: Tensor, bits: int, *, is_depthwise: bool) -> int:
        """Only the kernels of full convolutions and linear layers unpack narrow weights."""
        return codes.numel() if is_depthwise or bits > 4 else codes.numel() // (4 if bits <= 2 else 2)

    # The generator is imported late, so that a change to it leaves the earlier steps cached.
    def generate(self, job: Generate, out: Path) -> ProgramFacts:
        from qpipe.worker.backends.standalone import generating

        return generating.generate(job, out)

    def emulate(self, job: Emulate) -> EmulationFacts:
        from qpipe.worker.backends.standalone import emulating

        return emulating.emulate(job)


def _holds_codes(node: Node) -> bool:
    """Tells whether a node beside a conversion works on integers, so that the conversion folds into it."""
    if graphs.is_call(node, "getitem"):
        return _holds_codes(graphs.source(node))
    return qdq.is_conversion(node) or patterns.is_annotated(node)
