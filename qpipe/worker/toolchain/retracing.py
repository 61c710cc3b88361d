"""A speed-up: copy the calls that one of ExecuTorch's passes leaves alone.

Each of dozens of passes traces the whole graph again, working out every shape anew, to change a few nodes or none.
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
from executorch.exir.program import _program
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Interpreter, Node, Proxy, map_arg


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

    @property
    def mode(self) -> object:
        first = self.result[0] if isinstance(self.result, list | tuple) and self.result else self.result
        return getattr(first, "fake_mode", None)


_traced = WeakKeyDictionary[Node, _Traced]()


def copy_unchanged_calls() -> None:
    base, interpreter = pass_base._ExportPassBase, pass_base.ExportPass.ExportInterpreter
    trace, interpret, describe = base._fx, interpreter.call_function, base.ExportTracer.set_metadata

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

    def placeholder(self: Any, name: str, given: Any, meta: Any) -> ProxyValue:
        node = self.tracer.graph.create_node("placeholder", name)
        node.meta = meta.data | {"val": given}
        return ProxyValue(given, Proxy(node, self.tracer))

    def run_node(self: Any, node: Node) -> Any:
        self.node, self.callback.node_debug_str = node, node.name  # in the place of its whole text
        if node.op == "placeholder":
            return self.placeholder(node.target, node.args, node.kwargs)
        return Interpreter.run_node(self, node)

    def set_metadata(self: Any, node: Node, result: Any) -> None:
        if isinstance(result, FakeTensor):
            node.meta.update(val=result, tensor_meta=None)
        else:
            describe(self, node, result)

    base._fx, base.placeholder, base.ExportTracer.set_metadata = trace_or_copy, placeholder, set_metadata
    interpreter.call_function, interpreter.run_node = call_function, run_node


def trust(calls: Iterable[Node]) -> None:
    """Say that their values are what tracing would give, as after an export. That leaves out who needs gradients."""
    for call in calls:
        values = (x.meta.get("val") for x in call.all_input_nodes)
        if not (torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)):
            _remember(call, call.graph.owning_module)


def trust_delegates() -> None:
    """Tracing a delegate runs the whole graph that it was made of, whose results it has been given already."""
    to_backend = _program.EdgeProgramManager.to_backend

    def trusted(*arguments: Any, **options: Any) -> Any:
        lowered = to_backend(*arguments, **options)
        for graph in (lowered.exported_program(method).graph for method in lowered.methods):
            trust(graph.find_nodes(op="call_function", target=pass_base.executorch_call_delegate))
        return lowered

    _program.EdgeProgramManager.to_backend = trusted


def trust_graphs_to_annotate(passes: Any) -> None:
    """For Arm's manager of passes. Its first pass would trace every layer, to replace one pool."""
    transform = passes.transform_for_annotation_pipeline

    @torch.no_grad()
    def trusting(self: Any, graph_module: GraphModule) -> Any:
        trust(node for node in graph_module.graph.nodes if node.op == "call_function")
        return transform(self, graph_module)

    passes.transform_for_annotation_pipeline = trusting


def _remember(call: Node, root: Any) -> None:
    if _depends_on_layouts_alone(call.target):
        layouts = [_layout(_value(root, x)) for x in (*call.all_input_nodes, call)]
        if None not in layouts:
            _traced[call] = _Traced(call.target, call.args, call.kwargs, layouts, call.meta["val"])


def _copied(current: Any, target: Any, args: Any, kwargs: Any, meta: Any) -> ProxyValue | None:
    """If the pass asks for the very call that it was offered, and that would give what it gave before."""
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
    """An operator of the edge dialect is another name for one of torch's."""
    return target._op if type(target) is EdgeOpOverload else target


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


def _value(root: Any, node: Node) -> Any:
    if node.op == "get_attr" and "val" not in node.meta:
        return operator.attrgetter(str(node.target))(root)
    return node.meta.get("val")


def _layout(value: Any) -> object:
    """All that tracing can see of it. None where that is more than plain numbers."""
    if isinstance(value, list | tuple):
        return None if None in (parts := list(map(_layout, value))) else parts
    if isinstance(value, torch.nn.Module):
        return value
    if isinstance(value, FakeTensor):
        if value.constant is not None or value._has_symbolic_sizes_strides:
            return None
    elif type(value) not in (torch.Tensor, torch.nn.Parameter) or value.numel() < 2:  # whose number would be used
        return None
    gradients = value.requires_grad, torch.is_grad_enabled()
    return value.dtype, value.shape, value.stride(), value.storage_offset(), gradients
