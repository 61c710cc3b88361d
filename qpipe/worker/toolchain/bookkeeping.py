"""A speed-up: less of what torch and ExecuTorch do around each new node, which changes no graph."""

import functools
import importlib
import sys
import traceback
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from executorch.exir import pass_base
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node, Tracer
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import PythonKeyTracer
from torch.utils import _pytree as pytree

from qpipe.worker.toolchain.shortcuts import is_list_of_numbers


def make_nodes_quickly() -> None:
    # Each number among a new node's arguments is visited, for a warning to the author of a pass.
    vars(torch.fx.graph).update(
        pytree=_with(pytree, tree_iter=lambda _: ()), _snake_case=functools.cache(torch.fx.graph._snake_case)
    )
    snapshot = pass_base._extract_symbolic_snapshot

    def unless_fixed(value: Any) -> Any:
        """Each pass looks for symbols in the shape of every weight."""
        return None if isinstance(value, FakeTensor) and not value._has_symbolic_sizes_strides else snapshot(value)

    past_numbers = functools.partial(pytree.tree_map_only, is_leaf=is_list_of_numbers)
    vars(pass_base).update(_extract_symbolic_snapshot=unless_fixed, pytree=_with(pytree, tree_map_only=past_numbers))


def trace_without_extras() -> None:
    """Export walks the stack for each weight and then deletes that, and copies the inputs of Q and DQ for Inductor."""
    create = PythonKeyTracer.create_node

    def create_node(self: Any, kind: str, *others: Any, **options: Any) -> Node:
        recording = self.record_stack_traces
        self.record_stack_traces = recording and kind != "placeholder"
        try:
            return create(self, kind, *others, **options)
        finally:
            self.record_stack_traces = recording

    PythonKeyTracer.create_node = create_node  # type: ignore[method-assign]
    vars(proxy_tensor).update(_should_save_eager_input_vals=lambda *_: False)


def describe_weights_once() -> None:
    """Torch makes a fake of each weight that a pass reads, in a new mode, and ExecuTorch then makes its own."""
    tracer: Any = pass_base._ExportPassBase.ExportTracer
    create = tracer.create_node

    def create_node(self: Any, kind: str, *others: Any, **options: Any) -> Node:
        node: Node = (Tracer.create_node if kind == "get_attr" else create)(self, kind, *others, **options)
        return node

    tracer.create_node = create_node


def name_callers_quickly() -> None:
    """Arm's passes format the whole stack for each node that they make, and keep the last entry but one."""
    last_two = _with(traceback, format_stack=lambda: traceback.format_stack(sys._getframe(1), limit=2))
    for name in ("arm_pass", "arm_pass_utils"):
        vars(importlib.import_module(f"executorch.backends.arm._passes.{name}")).update(traceback=last_two)


def _with(module: ModuleType, **replacements: object) -> SimpleNamespace:
    """For one of the module's users, so that the others keep the real thing."""
    return SimpleNamespace(**vars(module) | replacements)
