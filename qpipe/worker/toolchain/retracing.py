"""A speed-up: copy the calls that one of ExecuTorch's passes leaves alone.

Each of dozens of passes traces the whole graph again, working out every shape anew, to change a few nodes or none.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from executorch.exir import pass_base
from executorch.exir.pass_base import ProxyValue
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Interpreter, Node, Proxy, map_arg


@dataclass(frozen=True)
class _Traced:
    """What a call gave when it was last traced, and all that that depended on."""

    target: Any
    args: Any
    kwargs: Any
    """A node gets new ones whenever it is edited."""
    layouts: list[object]
    """Of the inputs, and then of the result."""
    result: Any


_traced = WeakKeyDictionary[Node, _Traced]()


def copy_unchanged_calls() -> None:
    base, interpreter = pass_base._ExportPassBase, pass_base.ExportPass.ExportInterpreter
    trace, interpret = base._fx, interpreter.call_function

    def call_function(self: Any, target: Any, args: Any, kwargs: Any) -> Any:
        self.callback._offered = self, self.node, args, kwargs
        return interpret(self, target, args, kwargs)

    def trace_or_copy(self: Any, kind: str, target: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        made = kind == "call_function" and _copied(self, target, args, kwargs, meta)
        if not isinstance(made, ProxyValue):
            made = trace(self, kind, target, args, kwargs, meta)
        if kind == "call_function" and _depends_on_layouts_alone(target):
            node = made.node
            layouts = [*(_layout(_value(self, x)) for x in node.all_input_nodes), _layout(made.data)]
            if None not in layouts:
                _traced[node] = _Traced(target, node.args, node.kwargs, layouts, made.data)
        return made

    def run_node(self: Any, node: Node) -> Any:
        self.node, self.callback.node_debug_str = node, node.name  # in the place of its whole text
        return Interpreter.run_node(self, node)

    base._fx, interpreter.call_function, interpreter.run_node = trace_or_copy, call_function, run_node


def _copied(current: Any, target: Any, args: Any, kwargs: Any, meta: Any) -> ProxyValue | None:
    """If the pass asks for the very call that it was offered, and that would give what it gave before."""
    if not hasattr(current, "_offered"):
        return None
    interpreter, old, offered_args, offered_kwargs = current._offered
    if not ((before := _traced.get(old)) and target is old.target is before.target):
        return None
    is_unedited = before.args is old.args and before.kwargs is old.kwargs
    if not (is_unedited and _is_same(tuple(args), offered_args) and _is_same(kwargs, offered_kwargs)):
        return None
    inputs = [interpreter.env[x] for x in old.all_input_nodes]
    values = (*(x.data if isinstance(x, ProxyValue) else x for x in inputs), before.result)
    if list(map(_layout, values)) != before.layouts:
        return None

    def counterpart(node: Node) -> Any:
        given = interpreter.env[node]
        return given.node if isinstance(given, ProxyValue) else current.tracer.create_arg(given)

    graph, (new_args, new_kwargs) = current.tracer.graph, map_arg((old.args, old.kwargs), counterpart)
    name = graph._target_to_str(target.overloadpacket.__name__) if isinstance(target, torch._ops.OpOverload) else None
    node = graph.create_node("call_function", target, new_args, new_kwargs, name)
    node.meta = {key: old.meta[key] for key in _INHERITED if key in old.meta} | meta.data
    current.tracer.set_metadata(node, before.result)
    return ProxyValue(before.result, Proxy(node, current.tracer))


_INHERITED = (*torch.fx.proxy._COPY_META_FIELDS, "stack_trace")
"""What tracing takes from the old node, whatever the pass gives."""


def _is_same(given: Any, offered: Any) -> bool:
    """A pass may have put the same things into new containers."""
    if given is offered:
        return True
    if isinstance(given, dict) and isinstance(offered, dict):
        return list(given) == list(offered) and all(map(_is_same, given.values(), offered.values()))
    are_alike = any(isinstance(given, kind) and isinstance(offered, kind) for kind in (list, tuple))
    return are_alike and len(given) == len(offered) and all(map(_is_same, given, offered))


def _depends_on_layouts_alone(target: Any) -> bool:
    """A view also depends on the memory that it shares."""
    if schema := getattr(target, "_schema", None):
        return not any(x.alias_info for x in (*schema.arguments, *schema.returns))
    return target is pass_base.executorch_call_delegate


def _value(current: Any, node: Node) -> Any:
    if node.op == "get_attr" and "val" not in node.meta:
        return getattr(current.tracer.root, str(node.target))
    return node.meta.get("val")


def _layout(value: Any) -> object:
    """All that tracing can see of it. None where that is more than plain numbers."""
    if isinstance(value, list | tuple):
        return None if None in (parts := list(map(_layout, value))) else parts
    if isinstance(value, torch.nn.Module):
        return value
    if not isinstance(value, FakeTensor) or value.constant is not None or value._has_symbolic_sizes_strides:
        return None
    gradients = value.requires_grad, torch.is_grad_enabled()
    return value.fake_mode, value.dtype, value.shape, value.stride(), value.storage_offset(), gradients
