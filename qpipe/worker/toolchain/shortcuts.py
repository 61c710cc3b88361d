"""The small speed-ups: each spares torch or ExecuTorch one piece of repeated or needless work."""

import functools
import importlib
import re
from collections.abc import Callable
from contextlib import nullcontext
from types import MappingProxyType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import GraphModule, Node
from torch.fx.immutable_collections import immutable_list


def take_all() -> None:
    _recompile_lazily()
    _list_inputs_quickly()
    _prune_once_for_all_norms()
    _pass_lists_of_numbers_whole()
    _scan_the_dispatcher_once()
    _skip_annotations_of_kernels()
    _skip_absent_qat_patterns()


class _OnDemand:
    """An attribute of a GraphModule that exists once its code has been generated."""

    def __init__(self, name: str, generate: Callable[[GraphModule], Any]) -> None:
        self.name, self.generate = name, generate

    def __get__(self, module: GraphModule | None, owner: type) -> Any:
        if module is None:
            return self
        self.generate(module)
        return getattr(module, self.name)


def _recompile_lazily() -> None:
    """Each of hundreds of passes regenerates the module's Python code, which is then hardly ever called."""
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


def _list_inputs_quickly() -> None:
    """Arm's passes ask of each node whether it is a weight, and a signature lists all its weights for each answer."""

    def by_name(kind: InputKind) -> property:
        return property(
            lambda self: MappingProxyType({x.arg.name: x.target for x in self.input_specs if x.kind is kind})
        )

    signature: Any = ExportGraphSignature
    signature.inputs_to_parameters, signature.inputs_to_buffers = (
        by_name(InputKind.PARAMETER),
        by_name(InputKind.BUFFER),
    )


def _prune_once_for_all_norms() -> None:
    """Folding each batch norm goes through the whole graph for dead code, and then folding all of them does again."""
    utils: Any = importlib.import_module("torchao.quantization.pt2e.utils")
    fold = utils.fold_bn_weights_into_conv_node

    def fold_alone(conv: Node, weight: Node, bias: Node | None, norm: Node, *others: Any, **options: Any) -> None:
        gives_one_tensor = norm.target is torch.ops.aten.batch_norm.default
        with mock.patch.object(norm.graph, "eliminate_dead_code", bool) if gives_one_tensor else nullcontext():
            fold(conv, weight, bias, norm, *others, **options)

    utils.fold_bn_weights_into_conv_node = fold_alone


def is_list_of_numbers(values: object) -> bool:
    return isinstance(values, list) and len(values) > 8 and set(map(type, values)) <= {int, float}


def _pass_lists_of_numbers_whole() -> None:
    """Every pass traces and hashes the scale of each channel of each layer, one number at a time."""
    tracers: Any = importlib.import_module("torch.fx.proxy")._create_arg_bypass
    trace_each, hash_each = tracers[list], FakeTensorMode._prep_args_for_hash

    def trace_list(tracer: Any, values: list[Any]) -> Any:
        return list(values) if is_list_of_numbers(values) else trace_each(tracer, values)

    def hash_list(mode: FakeTensorMode, key: list[object], values: Any, *state: Any) -> None:
        if is_list_of_numbers(values):
            key.append((type(values), *map(type, values), *values))
        else:
            hash_each(mode, key, values, *state)

    tracers[list] = tracers[immutable_list] = trace_list
    FakeTensorMode._prep_args_for_hash = hash_list  # type: ignore[method-assign, assignment]


def _scan_the_dispatcher_once() -> None:
    """Each decomposition lists the composite operators, and scans all of them anew for every namespace."""
    utils: Any = importlib.import_module("torch._export.utils")
    collect = utils._collect_all_valid_cia_ops
    scan = utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)

    def collect_with_one_scan() -> Any:
        scan.cache_clear()  # operators may have been registered since
        return collect()

    for user in ("torch.export.exported_program", "torch.export.decomp_utils"):
        vars(importlib.import_module(user)).update(_collect_all_valid_cia_ops=collect_with_one_scan)


def _skip_annotations_of_kernels() -> None:
    """Each decomposition registers thousands of kernels, and half of that goes to evaluating `Callable[P, T]`."""

    class AnyCallable:
        def __getitem__(self, parameters: object) -> object:
            return Callable

        def __instancecheck__(self, value: object) -> bool:
            return callable(value)

    vars(torch._ops).update(Callable=AnyCallable())


def skip_absent_xnnpack_patterns() -> None:
    """XNNPACK exports eighteen small models to use as patterns, even for a graph with none of their operators."""

    def load(name: str) -> Any:
        return importlib.import_module(f"executorch.backends.xnnpack.{name}")

    def match_only_with(operators: str, owner: Any, method: str, patterns: Any, getter: str) -> None:
        original = getattr(owner, method)

        def call(self: Any, module: GraphModule) -> Any:
            with nullcontext() if _calls(module, operators) else mock.patch.object(patterns, getter, dict):
                return original(self, module)

        setattr(owner, method, call)

    passes, annotators = load("_passes"), load("quantizer.xnnpack_quantizer_utils")
    bilinear, attention = load("partition.graphs.bilinear_2d"), load("partition.graphs.sdpa")
    match_only_with("index|upsample", passes.ConvertToUpsampleBilinear2d, "call", bilinear, "get_graphs_dict")
    match_only_with("softmax|attention", passes.ConvertToSDPAPass, "call", attention, "get_graphs")
    _rewrite_only_with("batch_norm", annotators, "_do_annotate_conv_bn", lambda module: [])


def _skip_absent_qat_patterns() -> None:
    """Any batch norm makes `convert_pt2e` export dozens of patterns from training, all of which take a square root."""
    qat = importlib.import_module("torchao.quantization.pt2e.qat_utils")
    _rewrite_only_with("sqrt", qat, "_fold_conv_bn_qat_helper", lambda module: module)


def _rewrite_only_with(operators: str, owner: ModuleType, name: str, no_match: Callable[[GraphModule], Any]) -> None:
    original = getattr(owner, name)

    def rewrite(module: GraphModule, *arguments: Any, **options: Any) -> Any:
        module.graph.eliminate_dead_code()  # as the original does, whatever it finds
        module.recompile()
        return original(module, *arguments, **options) if _calls(module, operators) else no_match(module)

    setattr(owner, name, rewrite)


def _calls(module: GraphModule, operators: str) -> bool:
    targets = {node.target for node in module.graph.nodes if node.op == "call_function"}
    return any(re.search(operators, getattr(target, "__name__", "")) for target in targets)
