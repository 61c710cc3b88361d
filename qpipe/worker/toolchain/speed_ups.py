"""Speed-ups that reach into torch and ExecuTorch.

They apply only to the versions that they were tested with, and `QPIPE_SPEED_UPS=0` turns them off. A test
shows that the bytes are the same either way. Some act during the toolchain's import, so this module imports it late.
"""

import functools
import importlib
import os
import re
import sys
import typing
from collections.abc import Callable
from contextlib import nullcontext
from importlib.metadata import version
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.immutable_collections import immutable_list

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
    _import_exir_quickly()
    for module in _IMPORTED_BY_EVERY_EXPORT:
        importlib.import_module(module)
    retracing = importlib.import_module(f"{__package__}.retracing")
    retracing.copy_unchanged_calls()
    retracing.trust_delegates()
    importlib.import_module(f"{__package__}.decomposing").decompose_once()
    _recompile_lazily()
    _cache_fake_quantization()
    _cache_type_hints()
    _pass_lists_of_numbers_whole()
    _scan_the_dispatcher_once()
    _skip_annotations_of_kernels()
    _skip_absent_xnnpack_patterns()
    _skip_absent_qat_patterns()
    _search_histograms_quickly()


def _import_exir_quickly() -> None:
    """A second goes to parsing one YAML file in pure Python, and another to importing Inductor for one function."""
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
    sys.modules[name] = stand_in
    try:
        with mock.patch("ruamel.yaml.YAML", lambda **_: parser):
            importlib.import_module("executorch.exir")
    finally:
        del sys.modules[name]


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


def _cache_fake_quantization() -> None:
    """The cache of result shapes refuses all operators outside ATen, and most nodes are Q or DQ."""
    validate = FakeTensorMode._validate_cache_key

    def validate_others(mode: FakeTensorMode, operator: Any, *arguments: Any) -> None:
        if getattr(operator, "namespace", None) != "quantized_decomposed":
            validate(mode, operator, *arguments)

    FakeTensorMode._validate_cache_key = validate_others  # type: ignore[method-assign, assignment]


def _cache_type_hints() -> None:
    """Loading a graph evaluates the annotations of the same few dataclasses for every node and number."""
    serialize: Any = importlib.import_module("torch._export.serde.serialize")
    hints = functools.cache(lambda kind: typing.get_type_hints(kind, vars(sys.modules[kind.__module__])))
    serialize.typing = SimpleNamespace(**vars(typing) | {"get_type_hints": lambda kind, **_: hints(kind)})
    convert = serialize._dict_to_dataclass

    def convert_unless_plain(kind: Any, data: Any) -> Any:
        is_plain = kind in (int, str, bool) or (type(data) is list and set(map(type, data)) == {float})
        return data if is_plain else convert(kind, data)

    serialize._dict_to_dataclass = convert_unless_plain


def _pass_lists_of_numbers_whole() -> None:
    """Every pass traces and hashes the scale of each channel of each layer, one number at a time."""

    def numbers(values: Any) -> bool:
        return isinstance(values, list) and len(values) > 8 and set(map(type, values)) <= {int, float}

    tracers: Any = importlib.import_module("torch.fx.proxy")._create_arg_bypass
    trace_each, hash_each = tracers[list], FakeTensorMode._prep_args_for_hash

    def trace_list(tracer: Any, values: list[Any]) -> Any:
        return list(values) if numbers(values) else trace_each(tracer, values)

    def hash_list(mode: FakeTensorMode, key: list[object], values: Any, *state: Any) -> None:
        if numbers(values):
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


def _skip_absent_xnnpack_patterns() -> None:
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


def _search_histograms_quickly() -> None:
    observer: Any = importlib.import_module("torchao.quantization.pt2e").HistogramObserver
    observer._non_linear_param_search = histogram_range


def histogram_range(observer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The range that HistogramObserver chooses, with bisection where it walks a tensor one bin at a time.

    It trims 1e-5 of the values at a time, from the end where that frees more bins, until the error starts to grow.
    """
    total, counts = float(observer.histogram.sum()), observer.histogram.cumsum(0).numpy()
    belows, aboves = _trimmed_shares()
    lefts = counts.searchsorted((belows * total).astype(np.float32), "left")
    rights = counts.searchsorted((aboves * total).astype(np.float32), "right") - 1
    rising_rights = -rights
    first, last, least_error = 0, observer.bins - 1, float("inf")
    low = high = 0
    while first < last and belows[low] < aboves[high]:
        left, right = min(last, max(first, int(lefts[low + 1]))), max(first, min(last, int(rights[high + 1])))
        if (left, right) == (first, last):  # nothing happens until trimming from the top frees a bin
            high = int(rising_rights.searchsorted(-last, "right")) - 1
            continue
        if left - first > last - right:
            candidate, low = (left, last), low + 1
        else:
            candidate, high = (first, right), high + 1
        if (error := observer._compute_quantization_error(*candidate)) > least_error:
            break
        (first, last), least_error = candidate, error
    width = (observer.max_val - observer.min_val) / observer.bins
    return observer.min_val + width * first, observer.min_val + width * (last + 1)


@functools.cache
def _trimmed_shares() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """From 0 up and from 1 down, summed step by step so that they round as the observer's do."""
    steps = np.full(100_002, 1e-5)
    return np.cumsum(np.r_[0, steps]), np.cumsum(np.r_[1, -steps])
