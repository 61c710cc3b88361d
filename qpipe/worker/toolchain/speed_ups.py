"""Speed-ups that reach into torch and ExecuTorch.

They apply only to the versions that they were tested with, and `QPIPE_SPEED_UPS=0` turns them off. A test
shows that the bytes are the same either way. Some act during the toolchain's import, so this module imports it late.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import yaml

TESTED_VERSIONS = {"torch": "2.15.0", "executorch": "1.6.0", "torchao": "0.18.0"}
_IMPORTED_BY_EVERY_EXPORT = (
    "torch.export._trace",
    "torch.export._unlift",
    "torch._export.db.examples",
    "torch._inductor.compiler_bisector",
    "torch._inductor.ir",
)


def speed_ups_apply() -> bool:
    tested = all(version(package).partition("+")[0] == wanted for package, wanted in TESTED_VERSIONS.items())
    return tested and os.environ.get("QPIPE_SPEED_UPS") != "0"


def import_toolchain() -> None:
    if not speed_ups_apply():
        return
    with _without_searching_modules(), _standing_in({"triton": None, "cuda": None}):  # which torch takes for absent
        _import_exir_quickly()
        for module in _IMPORTED_BY_EVERY_EXPORT:
            importlib.import_module(module)
        importlib.import_module("executorch.backends.arm.quantizer")
    from qpipe.worker.toolchain import decomposing, histograms, retracing, shortcuts, storing

    retracing.copy_unchanged_calls()
    retracing.trust_delegates()
    retracing.trust_graphs_to_annotate(importlib.import_module("executorch.backends.arm._passes").ArmPassManager)
    decomposing.decompose_once()
    histograms.observe_quickly()
    storing.save_and_load_quickly()
    shortcuts.take_all()


def _without_searching_modules() -> Any:
    """Each operator notes the line and the module that define it, for which `inspect` goes through all modules."""
    describe, search = inspect.getframeinfo, inspect.getmodule

    def module_of(code: Any, file: str | None = None) -> ModuleType | None:
        return sys.modules.get(code.f_globals["__name__"]) if inspect.isframe(code) else search(code, file)

    return mock.patch.multiple(inspect, getframeinfo=functools.partial(describe, context=0), getmodule=module_of)


@contextmanager
def _standing_in(modules: Mapping[str, Any]) -> Iterator[None]:
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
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
