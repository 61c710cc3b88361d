"""Changes FX graphs, and keeps shapes and origins up to date."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from qpipe.worker.ir import floats, graphs, qdq
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.toolchain import private

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "debug_handle")


def _fake(node: Node) -> Any:
    return graphs.value(graphs.unobserved(node))


class Builder:
    """Makes nodes just before a given one, from which they inherit their origin and any mark that keeps it in float."""

    def __init__(self, node: Node, like: Node | None = None) -> None:
        self.node, self.graph, self.like = node, node.graph, like or node
        self.made: list[Node] = []
        self._mode = private.fake_mode(self.graph)

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(self.node):
            made = self.graph.call_function(target, args, kwargs)
        with self._mode:
            return self._described(made, target(*map_arg(args, _fake), **map_arg(kwargs, _fake)))

    @property
    def module(self) -> GraphModule:
        assert self.graph.owning_module
        return self.graph.owning_module

    def _described(self, made: Node, value: Any) -> Node:
        made.meta = {key: self.like.meta[key] for key in _INHERITED if key in self.like.meta} | {"val": value}
        if floats.is_kept(self.like) and not qdq.is_conversion(made):
            floats.keep([made])
        self.made.append(made)
        return made

    def _free_name(self, stem: str) -> str:
        return next(name for index in itertools.count() if not hasattr(self.module, name := f"{stem}_{index}"))

    def constant(self, tensor: Tensor) -> Node:
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.module.register_buffer(name := self._free_name("_constant"), tensor)
        with self.graph.inserting_before(self.node):
            return self._described(self.graph.get_attr(name), self._mode.from_tensor(tensor, static_shapes=True))

    def parameter(self, tensor: Tensor) -> Node:
        """Makes a constant that the quantizer can fold a batch norm into."""
        node = self.constant(tensor)
        stored = graphs.attribute(self.module, node)
        setattr(self.module, str(node.target), torch.nn.Parameter(stored, requires_grad=False))
        return node

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        return node if graphs.shape(node) == list(shape) else self(torch.ops.aten.reshape.default, node, list(shape))

    def quantize(self, node: Node, encoding: Encoding) -> Node:
        return self(torch.ops.quantized_decomposed.quantize_per_tensor.default, node, *astuple(encoding))

    def dequantize(self, codes: Node, encoding: Encoding) -> Node:
        return self(torch.ops.quantized_decomposed.dequantize_per_tensor.default, codes, *astuple(encoding))

    def dequantized(self, codes: Tensor, scales: Tensor, axis: int = 0) -> Node:
        """Adds a constant of symmetric codes, with one scale or one for each place along an axis, and its DQ."""
        decomposed, most = torch.ops.quantized_decomposed, torch.iinfo(codes.dtype).max
        limits = min(int(codes.min()), -most), most, codes.dtype
        if len(scales) == 1:
            return self(decomposed.dequantize_per_tensor.default, self.constant(codes), float(scales), 0, *limits)
        parameters = map(self.constant, (codes, scales.float(), torch.zeros(len(scales), dtype=torch.int64)))
        return self(decomposed.dequantize_per_channel.default, *parameters, axis, *limits)

    def observe(self, node: Node, observer: torch.nn.Module) -> Node:
        self.module.add_module(name := self._free_name("activation_post_process_added"), observer)
        with self.graph.inserting_before(self.node):
            return self._described(self.graph.call_module(name, (node,)), _fake(node))

    def inline(self, traced: GraphModule, inputs: list[Node]) -> Any:
        """Copies in a graph from `trace`, and gives its result."""
        made: dict[Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in traced.graph.nodes:
            if node.op == "get_attr":
                made[node] = self.constant(graphs.attribute(traced, node))
            elif node.op == "call_function":
                made[node] = self(node.target, *map_arg(node.args, made.get), **map_arg(node.kwargs, made.get))
        return map_arg(traced.graph.output_node().args[0], made.get)

    def traced(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Adds the calls that a plain PyTorch function makes. Nodes stand for tensors, in its arguments and results."""
        leaves, structure = pytree.tree_flatten(arguments)
        nodes, shapes = list(dict.fromkeys(x for x in leaves if isinstance(x, Node))), []

        def call(*values: Any) -> list[Any]:
            given = dict(zip(nodes, values, strict=True))
            filled = [given[x] if isinstance(x, Node) else x for x in leaves]
            results, shape = pytree.tree_flatten(function(*pytree.tree_unflatten(filled, structure)))
            shapes.append(shape)
            return results

        with self._mode:
            examples = [x.detach() if isinstance(x, Tensor) else x for x in map(_fake, nodes)]
            graph = make_fx(call, pre_dispatch=True)(*examples)
        graph.graph.eliminate_dead_code()
        return pytree.tree_unflatten(self.inline(graph, nodes), shapes[0])

    def replace(self, result: Any) -> None:
        """Replaces the builder's node with another, or with one for each of its results."""
        if isinstance(result, Node):
            self.node.replace_all_uses_with(result)
        else:
            for item in list(self.node.users):
                if item.users:
                    item.replace_all_uses_with(result[item.args[1]])
                self.graph.erase_node(item)
        self.graph.erase_node(self.node)


class Constants:
    """Knows the nodes that depend on no input, and computes their values."""

    def __init__(self, module: GraphModule, lifted: Mapping[str, Tensor] | None = None) -> None:
        self.module, self._lifted = module, lifted or {}
        self._nodes = graphs.constants(module, self._lifted)

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def add(self, nodes: Iterable[Node]) -> None:
        """Registers constants that a pass has made since."""
        self._nodes.update(nodes)

    def __getitem__(self, node: Node) -> Any:
        if node.op != "call_function":
            return self._lifted[node.name] if node.op == "placeholder" else graphs.attribute(self.module, node)
        with torch.no_grad():
            return graphs.evaluate(node, self.__getitem__)


def fill_values(module: GraphModule) -> None:
    """Gives a shape and a type to each node that has none. Conversion, and many a user's pass, adds such nodes."""
    mode = private.fake_mode(module.graph)
    for node in (x for x in module.graph.nodes if graphs.value(x) is None):
        if node.op == "get_attr" and isinstance(tensor := graphs.attribute(module, node), Tensor):
            node.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
        elif graphs.is_call(node, "getitem") and graphs.value(graphs.source(node)):
            node.meta["val"] = graphs.value(graphs.source(node))[node.args[1]]
        elif graphs.schema(node) and graphs.schema(node).returns:
            with mode:
                node.meta["val"] = graphs.evaluate(node, _fake)


def refresh_values(module: GraphModule, changed: Iterable[Node]) -> None:
    """Infers shapes and types again, for the nodes whose results a pass has changed."""
    for node in changed:
        node.meta.pop("val", None)
        node.meta.pop("tensor_meta", None)
    fill_values(module)


def adopt(module: GraphModule, other: GraphModule) -> None:
    """Gives a module another's graph and tensors."""
    for name, child in other.named_children():
        setattr(module, name, child)
    for node in other.graph.find_nodes(op="get_attr"):
        if "." not in node.target and not hasattr(module, node.target):
            module.register_buffer(node.target, getattr(other, node.target))
        elif "." not in node.target:
            setattr(module, node.target, getattr(other, node.target))
    module.graph = other.graph


def trace(node: Node, decompositions: dict[Any, Callable[..., Any]] | None = None) -> GraphModule:
    """Traces what PyTorch itself does for one call, into a graph whose inputs are the node's."""

    def call(*tensors: Tensor) -> Any:
        return graphs.evaluate(node, dict(zip(node.all_input_nodes, tensors, strict=True)).get)

    examples = [torch.zeros(x.shape, dtype=x.dtype) for x in map(graphs.value, node.all_input_nodes)]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # or an LSTM is one kernel of the host's
        traced: GraphModule = make_fx(call, decomposition_table=decompositions)(*examples)
    traced.graph.eliminate_dead_code()
    return traced
