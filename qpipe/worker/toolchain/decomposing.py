"""Decomposes a graph of ordinary layers once.

On its way to the edge dialect ExecuTorch traces a graph up to three times: to make it functional, to decompose all but
what a partitioner may want whole, and to decompose those of them that it does not.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from unittest import mock

from executorch.exir.program import _program
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from qpipe.worker.toolchain import by_calls
from qpipe.worker.toolchain.patching import replaces

ORDINARY = frozenset(
    {
        *("conv1d", "conv2d", "linear", "batch_norm", "pad", "dropout", "dropout_"),
        *("relu", "relu_", "hardtanh", "hardtanh_", "clamp", "sigmoid", "tanh"),
        *("add", "add_", "sub", "mul", "exp", "reciprocal", "softmax", "sum", "amax", "mean"),
        *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
        *("cat", "flatten", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "slice", "select"),
        *("quantize_per_tensor", "dequantize_per_tensor", "dequantize_per_channel"),
    }
)
"""For these operators, a test shows that one trace gives the same graph as three."""


@replaces("executorch/exir/program/_program.py", "torch/export/exported_program.py", digest="009012e9e4dc")
def decompose_once() -> None:
    to_edge, decompose = _program._gen_edge_manager_for_partitioners, ExportedProgram.run_decompositions

    def to_edge_quickly(partitioners: Mapping[str, list[Any]], programs: Mapping[str, Any], *others: Any) -> Any:
        if not all(_is_ordinary(x) and _is_traced_again(x, partitioners.get(name, ())) for name, x in programs.items()):
            return to_edge(partitioners, programs, *others)
        results: list[ExportedProgram] = []

        def if_needed(program: ExportedProgram, table: Any) -> ExportedProgram:
            if not table or (program in results and not any(x.target in table for x in _calls(program))):
                return program
            results.append(by_calls.decomposed(program, table) or decompose(program, table))
            return results[-1]

        with mock.patch.object(ExportedProgram, "run_decompositions", if_needed):
            return to_edge(partitioners, programs, *others)

    _program._gen_edge_manager_for_partitioners = to_edge_quickly


def _is_traced_again(program: ExportedProgram, partitioners: Iterable[Any]) -> bool:
    """Tells whether a second trace is certain. Without a partitioner's filter, it depends on the first one's result."""
    return all(partitioner.ops_to_not_decompose(program)[1] for partitioner in partitioners)


def _is_ordinary(program: ExportedProgram) -> bool:
    """Tells whether it has fixed sizes and ordinary operators, and writes to nothing that outlives a call."""
    schemas = {node: getattr(node.target, "_schema", None) for node in _calls(program)}
    if program.range_constraints or not all(x and x.name.partition("::")[2] in ORDINARY for x in schemas.values()):
        return False

    def is_own(node: Any) -> bool:
        if not (schema := schemas.get(node)):
            return False
        return is_own(node.args[0]) if schema.returns[0].alias_info else True

    has_only_results = all(spec.kind == OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs)
    return has_only_results and all(is_own(node.args[0]) for node, x in schemas.items() if x and x.is_mutable)


def _calls(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "call_function"]
