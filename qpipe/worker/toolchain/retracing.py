"""Copies the nodes that one of ExecuTorch's passes leaves alone, instead of tracing them.

Each of dozens of passes traces the whole graph again, inferring every shape anew, to change a few nodes or none.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from executorch.exir import pass_base
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_base import ProxyValue
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Interpreter, Node, Proxy, map_arg

from qpipe.worker.toolchain.patching import replaces


@dataclass(frozen=True)
class _Traced:
    """Records what a call gave when it was last traced, and everything that the result depended on."""

    target: Any
    args: Any
    kwargs: Any
    """A node gets new `args` and `kwargs` objects whenever it is edited."""
    layouts: list[object]
    """The inputs' layouts come first, and the result's is last."""
    result: Any

    @property
    def mode(self) -> object:
        first = self.result[0] if isinstance(self.result, list | tuple) and self.result else self.result
        return getattr(first, "fake_mode", None)


_traced = WeakKeyDictionary[Node, _Traced]()


@replaces("executorch/exir/pass_base.py", "torch/fx/proxy.py", digest="b7513a744fcd")
def copy_unchanged_calls() -> None:
    base, interpreter = pass_base._ExportPassBase, pass_base.ExportPass.ExportInterpreter
    trace, interpret = base._fx, interpreter.call_function

    def call_function(self: Any, target: Any, args: Any, kwargs: Any) -> Any:
        self.callback._offered = self, self.node, args, kwargs
        return interpret(self, target, args, kwargs)

    def trace_or_copy(self: Any, kind: str, target: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        if kind != "call_function":
            return trace(self, kind, target, args, kwargs, meta)
        if (copied := _copied(self, target, args, kwargs, meta)) is not None:
            return copied
        made = trace(self, kind, target, args, kwargs, meta)
        _remember(made.node, self.tracer.root)
        return made

    base._fx, interpreter.call_function = trace_or_copy, call_function


@replaces("executorch/exir/pass_base.py", "torch/fx/interpreter.py", digest="0099dcdf7eb0")
def skip_formatting_nodes() -> None:
    """Keeps the current node's name for error messages, where a pass would format the whole node."""

    def run_node(self: Any, node: Node) -> Any:
        self.node, self.callback.node_debug_str = node, node.name
        if node.op == "placeholder":
            return self.placeholder(node.target, node.args, node.kwargs)
        return Interpreter.run_node(self, node)

    pass_base.ExportPass.ExportInterpreter.run_node = run_node


def trust(calls: Iterable[Node]) -> None:
    """Takes the calls' stored values as traced, as after an export. They do not show which results need gradients."""
    for call in calls:
        values = (x.meta.get("val") for x in call.all_input_nodes)
        if not (torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)):
            _remember(call, call.graph.owning_module)


def _remember(call: Node, root: Any) -> None:
    if _depends_on_layouts_alone(call.target):
        layouts = [_layout(_value(root, x)) for x in (*call.all_input_nodes, call)]
        if None not in layouts:
            _traced[call] = _Traced(call.target, call.args, call.kwargs, layouts, call.meta["val"])


def _copied(current: Any, target: Any, args: Any, kwargs: Any, meta: Any) -> ProxyValue | None:
    """Copies the current node, if the pass asks for the same call and tracing would give the same result as before."""
    if not hasattr(current, "_offered"):
        return None
    interpreter, old, offered_args, offered_kwargs = current._offered
    if not ((before := _traced.get(old)) and old.target is before.target and _kernel(target) is _kernel(old.target)):
        return None
    is_unedited = before.args is old.args and before.kwargs is old.kwargs
    if not (is_unedited and _is_same(tuple(args), offered_args) and _is_same(kwargs, offered_kwargs)):
        return None
    inputs = [interpreter.env[x] for x in old.all_input_nodes]
    values = (*(x.data if isinstance(x, ProxyValue) else x for x in inputs), before.result)
    if before.mode is not current.fake_tensor_mode or list(map(_layout, values)) != before.layouts:
        return None

    def counterpart(node: Node) -> Any:
        given = interpreter.env[node]
        return given.node if isinstance(given, ProxyValue) else current.tracer.create_arg(given)

    graph, (new_args, new_kwargs) = current.tracer.graph, map_arg((old.args, old.kwargs), counterpart)
    name = graph._target_to_str(target.overloadpacket.__name__) if isinstance(target, torch._ops.OpOverload) else None
    node = graph.create_node("call_function", target, new_args, new_kwargs, name)
    node.meta = {key: old.meta[key] for key in _INHERITED if key in old.meta} | meta.data
    current.tracer.set_metadata(node, before.result)
    _traced[node] = _Traced(target, node.args, node.kwargs, before.layouts, before.result)
    return ProxyValue(before.result, Proxy(node, current.tracer))


def _kernel(target: Any) -> Any:
    """Returns the operator of torch that an operator of the edge dialect stands for."""
    return target._op if type(target) is EdgeOpOverload else target


_INHERITED = (*torch.fx.proxy._COPY_META_FIELDS, "stack_trace")
"""Tracing takes these keys from the old node, whatever the pass gives."""


def _is_same(given: Any, offered: Any) -> bool:
    """Compares by identity, except that a pass may have put the same objects into new containers."""
    if given is offered:
        return True
    if isinstance(given, dict) and isinstance(offered, dict):
        return list(given) == list(offered) and all(map(_is_same, given.values(), offered.values()))
    are_alike = any(isinstance(given, kind) and isinstance(offered, kind) for kind in (list, tuple))
    return are_alike and len(given) == len(offered) and all(map(_is_same, given, offered))


def _depends_on_layouts_alone(target: Any) -> bool:
    """Excludes views, which also depend on the memory that they share."""
    if schema := getattr(target, "_schema", None):
        return not any(x.alias_info for x in (*schema.arguments, *schema.returns))
    return target is pass_base.executorch_call_delegate


def _value(root: Any, node: Node) -> Any:
    if node.op == "get_attr" and "val" not in node.meta:
        return operator.attrgetter(str(node.target))(root)
    return node.meta.get("val")


def _layout(value: Any) -> object:
    """Returns all that tracing can see of a value, or None if that includes symbols or the data itself."""
    if isinstance(value, list | tuple):
        return None if None in (parts := list(map(_layout, value))) else parts
    if isinstance(value, torch.nn.Module):
        return value
    if isinstance(value, FakeTensor):
        if value.constant is not None or value._has_symbolic_sizes_strides:
            return None
    elif type(value) not in (torch.Tensor, torch.nn.Parameter) or value.numel() < 2:  # tracing reads a scalar's value
        return None
    gradients = value.requires_grad, torch.is_grad_enabled()
    return value.dtype, value.shape, value.stride(), value.storage_offset(), gradients
