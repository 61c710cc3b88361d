"""Captures one method of the user's module as a graph that takes and returns only tensors."""

import dataclasses
import inspect
import re
import traceback
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from qpipe import limits
from qpipe.errors import Interruption, Location, QpipeError, StageError, UsageError, listing
from qpipe.facts import FORWARD, Axis, Port
from qpipe.spec.inputs import InputSpec
from qpipe.worker.frontend import complex_numbers, detectors, padding
from qpipe.worker.frontend.loader import Model
from qpipe.worker.ir import eager, graphs, names, origins, sizes
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.process import failure, local
from qpipe.worker.toolchain import private


class Capture:
    """Calls a method once to see what it returns, and can then export it. The call changes the module's state."""

    def __init__(self, name: str, model: Model, declared: list[InputSpec]) -> None:
        self.name, self._module, self._declared = name, model.module, declared
        self._key = ("model", "inputs") if name == FORWARD else ("methods", name, "inputs")
        leaves, self._structure = pytree.tree_flatten((model.args, model.kwargs))
        limits.require_tensors((x.shape for x in eager.tensors(leaves)), f"the inputs of {name}", self._key)
        self._leaves = [_plain(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.examples = eager.tensors(self._leaves)
        self._varying = model.varying or [[] for _ in self.examples]
        self.padded: padding.PaddedOutputs | None = None
        with torch.no_grad():
            results = self(*self.examples)
        limits.require_tensors((x.shape for x in results), f"the outputs of {name}", self._key)
        self.results, self._names = tuple(x.clone() for x in results), _output_names(self._result)
        self._input_names = [x.name for x in declared]
        if model.imported:
            ports = model.imported.traced.ports
            self._input_names, self._names = [*ports.inputs], _distinct([name for name, _ in ports.outputs])

    def __call__(self, *tensors: Tensor) -> eager.Sample:
        given = iter(tensors)
        leaves = [next(given).clone() if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        try:
            self._result: Any = self._module(*args, **kwargs)
        except Exception as error:
            raise self._on_declared_inputs(error) from None
        if dataclasses.is_dataclass(self._result) and type(self._result) not in pytree.SUPPORTED_NODES:
            torch.export.register_dataclass(type(self._result))
        results = eager.tensors(self._result)
        return self.padded.of(results) if self.padded else results

    def graph(self) -> GraphModule:
        arguments = pytree.tree_unflatten(self._leaves, self._structure)
        shapes = sizes.for_export(self.examples, self._varying)
        try:
            with private.recording_frames(local.is_local):
                program = torch.export.export(self._module, *arguments, dynamic_shapes=shapes, strict=False)
        except Exception as error:
            violated = re.search(r"Constraints violated.*?\n  - (.*?)(\. If you|\n|$)", str(error), re.DOTALL)
            if not (shapes and violated):
                raise self._not_exportable(error) from error
            hint = "narrow its bounds; or look for len(), int() or a branch on a size in the model"
            raise UsageError(
                f"{self.name} does not hold for every size: {violated[1]}", hint=hint, key=self._key
            ) from None
        names.encode_all(program)
        module = graphs.unlift(program)
        _keep_only_tensors(module)
        _spare_inputs(module)
        for node in graphs.calls(module, "detach"):
            if graphs.mutates(node):  # follows each `torch.tensor(...)`, and would make the constant look like state
                Builder(node).replace(graphs.source(node))
        module.recompile()
        self.lines = origins.stamp(module, _source_line, self.name)
        try:
            complex_numbers.make_real(module)
            self.padded = padding.pad_all(module)
        except QpipeError as error:
            if error.call and (place := self.lines[error.call])[0]:
                error.location = Location(str(place[0]), int(place[1]))
            raise
        if self.padded:
            self.results = self.padded.of(self.results)
            self._names = _distinct([*self._names, *["count"] * len(self.padded.counted)])
        detectors.mark(module)
        module.recompile()
        return module

    def inputs(self, graph: GraphModule) -> list[Port]:
        own = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        chosen = [given or name for given, name in zip(self._input_names or own, own, strict=True)]
        return list(map(self._port, chosen, self.examples, self._varying))

    def outputs(self, graph: GraphModule) -> list[Port]:
        given = zip(map(graphs.value, graph.graph.find_nodes(op="placeholder")), self._varying, strict=True)
        symbols = {str(value.shape[x.axis]): x for value, axes in given for x in axes}
        varying = (sizes.in_terms_of(symbols, graphs.value(node)) if symbols else [] for node in graphs.outputs(graph))
        return list(map(self._port, self._names, self.results, varying))

    def _port(self, name: str, example: Tensor, varies: list[Axis]) -> Port:
        dtype = graphs.dtype_name(example.dtype)
        return Port(name=name, shape=list(example.shape), dtype=dtype, method=self.name, varies=varies)

    def _not_exportable(self, error: Exception) -> QpipeError:
        """Points at the line where tracing stopped, or else at the method."""
        explained = failure.explain(error)
        if isinstance(explained, StageError) and not isinstance(explained, Interruption):
            code = getattr(inspect.unwrap(self._module.forward), "__code__", None)
            frames = [
                (x.filename, x.lineno or 0)
                for cause in failure.chain(error)
                for x in traceback.extract_tb(cause.__traceback__)
            ]
            place = local.innermost(frames) or (code and local.innermost([(code.co_filename, code.co_firstlineno)]))
            explained.location = explained.location or (failure.location(*place) if place else None)
            explained.hint = f"{explained.hint}; or end the program before that line, with model.until"
        return explained

    def _on_declared_inputs(self, error: Exception) -> QpipeError:
        """Points a failure at the declared inputs, since a wrong shape is its most common cause."""
        explained = failure.explain(error)
        if self._declared:
            subject = "the model" if self.name == FORWARD else self.name
            declared = listing(f"{x.dtype}{x.greatest}" for x in self._declared)
            explained.message = f"{subject} fails on the declared inputs, {declared}: {explained.message}"
            explained.hint, explained.key = f"check each shape and dtype under `{'.'.join(self._key)}`", self._key
        return explained


def _source_line(frames: list[tuple[str, str]]) -> tuple[str, int]:
    file, line = local.innermost(frames) or ("", "0")
    return local.shown(file), int(line)


def _plain(tensor: Tensor) -> Tensor:
    """Copies an input into memory of its own, since export takes a tensor that is given twice for one input."""
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.float() if tensor.is_floating_point() else tensor


def _keep_only_tensors(module: GraphModule) -> None:
    """Removes numbers and None from the arguments and results, since they are constants of the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        if not isinstance(graphs.value(node), Tensor):
            module.graph.erase_node(node)
    output = module.graph.output_node()
    if not isinstance(output.args[0], torch.fx.Node):
        output.args = (tuple(x for x in pytree.tree_leaves(output.args[0]) if isinstance(x, torch.fx.Node)),)


def _spare_inputs(module: GraphModule) -> None:
    """Clones each input that the graph writes to, or the program would gain an output for it."""
    written = {graphs.storage(graphs.source(node)) for node in graphs.calls(module) if graphs.mutates(node)}
    for node in module.graph.find_nodes(op="placeholder"):
        if node in written:
            users = list(node.users)
            copy = Builder(min(users))(torch.ops.aten.clone.default, node)
            for user in users:
                user.replace_input_with(node, copy)


def _output_names(result: Any) -> list[str]:
    paths = [pytree.keystr(path) for path, leaf in pytree.tree_leaves_with_path(result) if isinstance(leaf, Tensor)]
    words = [re.sub(r"\W+", "_", path).strip("_") for path in paths]
    return _distinct([name if name[:1].isalpha() else f"output_{name}".rstrip("_") for name in words])


def _distinct(wanted: list[str]) -> list[str]:
    distinct: dict[str, None] = {}
    for name in wanted:
        spellings = chain([name], (f"{name}_{number}" for number in count(2)))
        distinct[next(spelling for spelling in spellings if spelling not in distinct)] = None
    return list(distinct)
