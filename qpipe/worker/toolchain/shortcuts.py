"""Spares torch several small pieces of repeated or needless work."""

import functools
import importlib
from collections.abc import Callable
from types import MappingProxyType
from typing import Any
from unittest import mock

import torch
from torch._export.serde import serialize
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from qpipe.worker.toolchain.patching import altered, replaces


class _OnDemand:
    """Generates a GraphModule's code when an attribute that depends on it is first read."""

    def __init__(self, name: str, generate: Callable[[GraphModule], Any]) -> None:
        self.name, self.generate = name, generate

    def __get__(self, module: GraphModule | None, owner: type) -> Any:
        if module is None:
            return self
        self.generate(module)
        return getattr(module, self.name)


@replaces("torch/fx/graph_module.py", digest="473cbe262be8")
def recompile_lazily() -> None:
    """Generates a module's Python code on first use. Hundreds of passes regenerate it, and hardly any calls it."""
    generate, generated = GraphModule.recompile, ("_code", "_lineno_map", "_prologue_start")

    class Result:
        def __init__(self, module: GraphModule) -> None:
            self.module = module

        def __getattr__(self, name: str) -> Any:
            return getattr(generate(self.module), name)

    def recompile(module: GraphModule) -> Any:
        if info := getattr(module.graph._codegen, "pytree_info", None):
            module._in_spec, module._out_spec = info.in_spec, info.out_spec
        for name in generated:
            vars(module).pop(name, None)
        type(module).forward = _OnDemand("forward", generate)  # type: ignore[assignment] # each module has its own class
        return Result(module)

    for name in generated:
        setattr(GraphModule, name, _OnDemand(name, generate))
    GraphModule.recompile = recompile  # type: ignore[method-assign, assignment]


@replaces("torch/export/graph_signature.py", digest="a885c6dc0714")
def list_weights_quickly() -> None:
    """Lists a signature's weights with fewer checks, since Arm's passes ask for the whole list at each node."""

    def by_name(kind: InputKind) -> property:
        return property(
            lambda self: MappingProxyType({x.arg.name: x.target for x in self.input_specs if x.kind is kind})
        )

    signature: Any = ExportGraphSignature
    signature.inputs_to_parameters = by_name(InputKind.PARAMETER)
    signature.inputs_to_buffers = by_name(InputKind.BUFFER)


@replaces(
    "torch/_export/utils.py", "torch/export/exported_program.py", "torch/export/decomp_utils.py", digest="afe8c16ca061"
)
def scan_dispatcher_once() -> None:
    """Scans the composite operators once for each decomposition table, where torch does so for every namespace."""
    utils: Any = importlib.import_module("torch._export.utils")
    collect = utils._collect_all_valid_cia_ops
    scan = utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)

    def collect_with_one_scan() -> Any:
        scan.cache_clear()  # operators may have been registered since
        return collect()

    for user in ("torch.export.exported_program", "torch.export.decomp_utils"):
        vars(importlib.import_module(user)).update(_collect_all_valid_cia_ops=collect_with_one_scan)


@replaces("torch/fx/graph.py", digest="5af09059fd12")
def skip_argument_warning() -> None:
    """Skips the visit to every argument of a new node, whose only purpose is a warning to the author of a pass."""
    vars(torch.fx.graph).update(pytree=altered(pytree, tree_iter=lambda _: ()))


@replaces("torch/_export/serde/serialize.py", digest="3bb8f79ed6b2")
def skip_canonicalizing() -> None:
    """Skips canonicalizing a deep copy of each saved graph, whose result torch throws away."""
    vars(serialize).update(canonicalize=lambda *_: None)


@replaces("executorch/exir/passes/replace_view_copy_with_view_pass.py", digest="440e72908536")
def make_views_quickly() -> None:
    """Spares the pass that makes views two of its walks over the whole graph for each view."""
    views: Any = importlib.import_module("executorch.exir.passes.replace_view_copy_with_view_pass")

    def map_specs(function: Callable[[Any], Any], specs: Any) -> Any:
        return function(specs) if isinstance(specs, views.TensorSpec) else pytree.tree_map(function, specs)

    def unless_mutated(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, root: GraphModule) -> Any:
            nodes = (node for x in root.modules() if isinstance(x, GraphModule) for node in x.graph.nodes)
            if any(map(views._mutated_inputs, nodes)):
                return method(self, root)
            with mock.patch.object(views, "is_copy_to_view_safe", lambda _: True):
                return method(self, root)

        return call

    views.pytree, own = altered(pytree, tree_map=map_specs), views.ReplaceViewCopyWithViewPass
    own.call, own.ensures = map(unless_mutated, (own.call, own.ensures))
