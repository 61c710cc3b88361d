"""Imports torch and ExecuTorch, and patches them where they repeat work.

A speed-up has to leave every program's bytes as they are, and to save at least 3% of some build's function calls, which
benchmarks/speed_ups.py counts. Some act during the toolchain's import, so this module does not import it at the top.
"""

import importlib
import inspect
import sys
from contextlib import ExitStack
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import yaml

from qpipe.worker.toolchain import patching, patterns

_IMPORTED_BY_EVERY_EXPORT = (
    "torch.export._trace",
    "torch.export._unlift",
    "torch._export.db.examples",
    "torch._export.passes.replace_autocast_with_hop_pass",
    "torch._export.passes.replace_set_grad_with_hop_pass",
    "torch._inductor.compiler_bisector",
    "torch._inductor.ir",
    "torch._subclasses.schema_check_mode",
    "torch.fx.experimental.validator",
    "torch.utils.serialization",
    "multiprocessing.synchronize",
)


def import_torch() -> None:
    """Imports torch alone, so that the caller can start other work before `import_toolchain`."""
    if patching.is_enabled():
        find_callers_directly()
        importlib.import_module("torch")


def import_toolchain() -> None:
    if not patching.is_enabled():
        return
    with ExitStack() as while_importing:
        parse_yaml_in_c(while_importing)
        import_inductor_lazily(while_importing)
        importlib.import_module("executorch.exir")
    for module in _IMPORTED_BY_EVERY_EXPORT:
        importlib.import_module(module)
    from qpipe.worker.toolchain import decomposing, histograms, loading, retracing, shapes, shortcuts

    decomposing.decompose_once()
    histograms.bisect_histograms()
    loading.read_schema_once()
    loading.load_values_directly()
    retracing.copy_unchanged_calls()
    retracing.skip_formatting_nodes()
    shapes.shape_q_and_dq_directly()
    shortcuts.recompile_lazily()
    shortcuts.list_weights_quickly()
    shortcuts.make_views_quickly()
    shortcuts.scan_dispatcher_once()
    shortcuts.skip_argument_warning()
    shortcuts.skip_canonicalizing()


def import_backends() -> None:
    """Imports nothing itself. Each of these patches waits until its module is imported."""
    if patching.is_enabled():
        patterns.skip_qat_patterns()
        patterns.skip_conv_bn_patterns()
        patterns.skip_bilinear_patterns()
        patterns.skip_attention_patterns()


@patching.replaces("torch/library.py", "torch/_library/utils.py", digest="c399e2d3bec5")
def find_callers_directly() -> None:
    """Reads from a frame which module registers an operator, where `inspect` searches the files of all modules."""

    def get_source(stacklevel: int) -> str:
        frame = sys._getframe(stacklevel)
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def getmodule(frame: FrameType) -> ModuleType | None:
        is_in_module = frame.f_globals.get("__file__") == frame.f_code.co_filename
        return (sys.modules.get(frame.f_globals["__name__"]) if is_in_module else None) or inspect.getmodule(frame)

    quick = patching.altered(inspect, getmodule=getmodule)
    patching.after_import("torch.library", lambda module: vars(module).update(inspect=quick))
    patching.after_import("torch._library.utils", lambda module: vars(module).update(get_source=get_source))


@patching.replaces("executorch/exir/dialects/edge/_ops.py", digest="8642b389a10f")
def parse_yaml_in_c(while_importing: ExitStack) -> None:
    """Parses the edge dialect's operators with libyaml, where ExecuTorch uses a parser in pure Python."""
    parser = SimpleNamespace(load=lambda text: yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    while_importing.enter_context(mock.patch("ruamel.yaml.YAML", lambda **_: parser))


@patching.replaces(
    "torch/export/_remove_auto_functionalized_pass.py", "torch/_inductor/fx_passes/post_grad.py", digest="287760d2f9b6"
)
def import_inductor_lazily(while_importing: ExitStack) -> None:
    """Imports Inductor's passes only for a graph that needs the one function that torch.export takes from them."""
    import torch

    name = "torch._inductor.fx_passes.post_grad"

    def decompose_auto_functionalized(graph: torch.fx.Graph) -> None:
        if any(isinstance(x.target, torch._ops.HigherOrderOperator) and "functional" in x.name for x in graph.nodes):
            importlib.import_module(name).decompose_auto_functionalized(graph)

    if name not in sys.modules:
        stand_in: Any = ModuleType(name)
        stand_in.decompose_auto_functionalized = decompose_auto_functionalized
        sys.modules[name] = stand_in
        while_importing.callback(sys.modules.pop, name)
