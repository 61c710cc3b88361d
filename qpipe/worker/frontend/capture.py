"""Capture one method of the user's module as a graph that takes and gives tensors only."""

import dataclasses
import re
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from qpipe.errors import QpipeError, listing
from qpipe.facts import FORWARD, Port
from qpipe.spec.sections import InputSpec
from qpipe.worker.frontend.loader import Model
from qpipe.worker.ir import eager, graphs, origins
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.process import failure, tracer


class Capture:
    """It calls the method once, to see what it gives."""

    def __init__(self, name: str, model: Model, declared: list[InputSpec]) -> None:
        self.name, self._module, self._declared = name, model.module, declared
        leaves, self._structure = pytree.tree_flatten((model.args, model.kwargs))
        self._leaves = [_plain(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.examples = eager.tensors(self._leaves)
        (results,) = eager.run(self._module, [self.examples], self)
        self.outputs = self._ports(_output_names(self._result), results)

    def __call__(self, *tensors: Tensor) -> eager.Sample:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        try:
            self._result = self._module(*args, **kwargs)
        except Exception as error:
            raise self._on_declared_inputs(error) from None
        _register_dataclass(self._result)
        return eager.tensors(self._result)

    def graph(self) -> GraphModule:
        arguments = pytree.tree_unflatten(self._leaves, self._structure)
        module = graphs.unlift(torch.export.export(self._module, *arguments, strict=False))
        _keep_only_tensors(module)
        _spare_inputs(module)
        for node in graphs.calls(module, "detach"):
            if graphs.mutates(node):  # follows each `torch.tensor(...)`, and would make the constant look like state
                Builder(node).replace(graphs.source(node))
        module.recompile()
        origins.stamp(module, _source_line, self.name)
        return module

    def inputs(self, graph: GraphModule) -> list[Port]:
        declared = [declared.name for declared in self._declared]
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        return self._ports([x or name for x, name in zip(declared or names, names, strict=True)], self.examples)

    def _ports(self, names: list[str], tensors: eager.Sample) -> list[Port]:
        return [
            Port(name=name, shape=list(x.shape), dtype=graphs.dtype_name(x.dtype), method=self.name)
            for name, x in zip(names, tensors, strict=True)
        ]

    def _on_declared_inputs(self, error: Exception) -> QpipeError:
        """A model that fails on its first call has most often been given the wrong shape."""
        explained = failure.explain(error)
        if self._declared:
            subject, key = ("the model", ("model",)) if self.name == FORWARD else (self.name, ("methods", self.name))
            declared = listing(f"{x.dtype}{x.shape}" for x in self._declared)
            explained.message = f"{subject} fails on the declared inputs, {declared}: {explained.message}"
            explained.hint, explained.key = (
                f"check each shape and dtype under `{'.'.join(key)}.inputs`",
                (*key, "inputs"),
            )
        return explained


def _source_line(frames: list[tuple[str, str]]) -> tuple[str, int]:
    """The innermost frame in the user's code, or failing that in a library of models."""
    local = [frame for frame in frames if tracer.is_local(frame[0])]
    library = [frame for frame in frames if not re.search(r"-packages/torch(ao)?/|^<|/qpipe/worker/", frame[0])]
    file, line = (local or library or [("", "0")])[-1]
    return tracer.shown(file), int(line)


def _plain(tensor: Tensor) -> Tensor:
    """Each input gets memory of its own, since export takes one tensor given twice to be one input."""
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.float() if tensor.is_floating_point() else tensor


def _register_dataclass(result: Any) -> None:
    if dataclasses.is_dataclass(result) and type(result) not in pytree.SUPPORTED_NODES:
        torch.export.register_dataclass(type(result))


def _keep_only_tensors(module: GraphModule) -> None:
    """Numbers and None among the arguments and results are constants of the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        if not isinstance(graphs.value(node), Tensor):
            module.graph.erase_node(node)
    output = module.graph.output_node()
    if not isinstance(output.args[0], torch.fx.Node):
        output.args = (tuple(x for x in pytree.tree_leaves(output.args[0]) if isinstance(x, torch.fx.Node)),)
    module.recompile()


def _spare_inputs(module: GraphModule) -> None:
    """A program that writes to its input would gain an output for it."""
    written = {graphs.storage(graphs.source(node)) for node in graphs.calls(module) if graphs.mutates(node)}
    for node in module.graph.find_nodes(op="placeholder"):
        if node in written:
            users = list(node.users)
            copy = Builder(min(users))(torch.ops.aten.clone.default, node)
            for user in users:
                user.replace_input_with(node, copy)
    module.recompile()


def _output_names(result: Any) -> list[str]:
    paths = [pytree.keystr(path) for path, leaf in pytree.tree_leaves_with_path(result) if isinstance(leaf, Tensor)]
    names = [re.sub(r"\W+", "_", path).strip("_") for path in paths]
    distinct: list[str] = []
    for name in (name if name[:1].isalpha() else f"output_{name}".rstrip("_") for name in names):
        spellings = chain([name], (f"{name}_{number}" for number in count(2)))
        distinct.append(next(spelling for spelling in spellings if spelling not in distinct))
    return distinct
