"""Skips exporting the small models that a pass uses as patterns, when the graph lacks an operator that they need."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock

from qpipe.worker.toolchain.patching import after_import, replaces


@replaces("torchao/quantization/pt2e/qat_utils.py", digest="6cca28d36792")
def skip_qat_patterns() -> None:
    """Skips dozens of patterns from training, which any batch norm triggers and which all take a square root."""
    _rewrite_only_with("sqrt", "torchao.quantization.pt2e.qat_utils", "_fold_conv_bn_qat_helper", lambda graph: graph)


@replaces("executorch/backends/xnnpack/quantizer/xnnpack_quantizer_utils.py", digest="d895c421ecf9")
def skip_conv_bn_patterns() -> None:
    annotators = "executorch.backends.xnnpack.quantizer.xnnpack_quantizer_utils"
    _rewrite_only_with("batch_norm", annotators, "_do_annotate_conv_bn", lambda _: [])


@replaces(
    "executorch/backends/xnnpack/_passes/convert_to_upsample_bilinear2d.py",
    "executorch/backends/xnnpack/partition/graphs/bilinear_2d.py",
    digest="1806378f4b84",
)
def skip_bilinear_patterns() -> None:
    after_import(
        "executorch.backends.xnnpack._passes.convert_to_upsample_bilinear2d",
        lambda x: _match_only_with("index|upsample", x.ConvertToUpsampleBilinear2d, x.bilinear_2d, "get_graphs_dict"),
    )


@replaces(
    "executorch/backends/xnnpack/_passes/convert_to_sdpa.py",
    "executorch/backends/xnnpack/partition/graphs/sdpa.py",
    digest="e266ad0debdd",
)
def skip_attention_patterns() -> None:
    after_import(
        "executorch.backends.xnnpack._passes.convert_to_sdpa",
        lambda x: _match_only_with("softmax|attention", x.ConvertToSDPAPass, x.sdpa, "get_graphs"),
    )


def _match_only_with(operators: str, export_pass: Any, patterns: object, getter: str) -> None:
    original = export_pass.call

    def call(self: Any, graph_module: Any) -> Any:
        with nullcontext() if _calls(graph_module, operators) else mock.patch.object(patterns, getter, dict):
            return original(self, graph_module)

    export_pass.call = call


def _rewrite_only_with(operators: str, module: str, function: str, no_match: Callable[[Any], object]) -> None:
    def patch(owner: object) -> None:
        original = getattr(owner, function)

        def rewrite(graph_module: Any, *arguments: Any, **options: Any) -> Any:
            graph_module.graph.eliminate_dead_code()  # as the original does, whatever it finds
            graph_module.recompile()
            if _calls(graph_module, operators):
                return original(graph_module, *arguments, **options)
            return no_match(graph_module)

        setattr(owner, function, rewrite)

    after_import(module, patch)


def _calls(graph_module: Any, operators: str) -> bool:
    targets = {node.target for node in graph_module.graph.nodes if node.op == "call_function"}
    return any(re.search(operators, getattr(target, "__name__", "")) for target in targets)
