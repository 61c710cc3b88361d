"""Speed-ups that reach into torch and ExecuTorch.

They apply only to the versions that they were tested with, and `QPIPE_SPEED_UPS=0` turns them off. A test
shows that the bytes are the same either way. Some act during the toolchain's import, so this module imports it late.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import yaml

from qpipe.host import start_up

TESTED_VERSIONS = {"torch": "2.15.0", "executorch": "1.6.0", "torchao": "0.18.0"}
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
_UNUSED = {
    "triton": None,
    "cuda": None,
    "networkx": SimpleNamespace(DiGraph=object, __spec__=importlib.util.find_spec("networkx")),
}
"""Torch takes the first two for absent, and only names the last one's type until it trains a model."""


def speed_ups_apply() -> bool:
    tested = all(version(package).partition("+")[0] == wanted for package, wanted in TESTED_VERSIONS.items())
    return tested and start_up.speed_ups_are_wanted()


@functools.cache
def import_torch() -> None:
    """The first part of `import_toolchain`, for a caller that has something to start before the rest."""
    if speed_ups_apply():
        _find_modules_by_name()
        with _importing():
            importlib.import_module("torch")


def import_toolchain() -> None:
    if not speed_ups_apply():
        return
    import_torch()
    with _importing():
        _import_exir_quickly()
        for module in _IMPORTED_BY_EVERY_EXPORT:
            importlib.import_module(module)
    from qpipe.worker.toolchain import bookkeeping, decomposing, histograms, retracing, shapes, shortcuts, storing

    retracing.copy_unchanged_calls()
    retracing.trust_delegates()
    decomposing.decompose_once()
    histograms.observe_quickly()
    storing.save_and_load_quickly()
    shapes.shape_directly()
    shortcuts.take_all()
    bookkeeping.make_nodes_quickly()
    bookkeeping.trace_without_extras()
    bookkeeping.describe_weights_once()


def import_backends() -> None:
    if not speed_ups_apply():
        return
    from qpipe.worker.toolchain import bookkeeping, retracing, shortcuts

    with _importing():
        arm = importlib.import_module("executorch.backends.arm._passes")
        shortcuts.skip_absent_xnnpack_patterns()
    retracing.trust_graphs_to_annotate(arm.ArmPassManager)
    bookkeeping.name_callers_quickly()


def _find_modules_by_name() -> None:
    """Each operator notes the module that defines it, for which `inspect` goes through the files of all modules."""
    search = inspect.getmodule

    def module_of(thing: Any, file: str | None = None) -> ModuleType | None:
        if inspect.isframe(thing) and thing.f_globals.get("__file__") == thing.f_code.co_filename:
            return sys.modules.get(thing.f_globals["__name__"]) or search(thing, file)
        return search(thing, file)

    inspect.getmodule = module_of  # type: ignore[assignment]


@contextmanager
def _importing() -> Iterator[None]:
    with _standing_in(_UNUSED), start_up.dataclass_methods_on_first_use():
        yield


@contextmanager
def _standing_in(modules: Mapping[str, Any]) -> Iterator[None]:
    absent = {name: module for name, module in modules.items() if name not in sys.modules}
    sys.modules.update(absent)
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def _import_exir_quickly() -> None:
    """A second goes to parsing one YAML file in pure Python, and another to importing Inductor for one function."""
    import torch

    name = "torch._inductor.fx_passes.post_grad"

    def decompose_auto_functionalized(graph: torch.fx.Graph) -> None:
        if any(
            isinstance(node.target, torch._ops.HigherOrderOperator) and "functional" in node.name
            for node in graph.nodes
        ):
            importlib.import_module(name).decompose_auto_functionalized(graph)

    stand_in = ModuleType(name)
    vars(stand_in).update(decompose_auto_functionalized=decompose_auto_functionalized)
    parser = SimpleNamespace(load=lambda text: yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    with _standing_in({name: stand_in}), mock.patch("ruamel.yaml.YAML", lambda **_: parser):
        importlib.import_module("executorch.exir")
