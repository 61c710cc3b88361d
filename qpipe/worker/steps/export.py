"""Capture the model as a graph, and hold the graph to the module."""

import dataclasses
import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from qpipe.errors import QpipeError, UsageError, listing
from qpipe.facts import Port
from qpipe.facts.model import ExportFacts
from qpipe.jobs import Export
from qpipe.spec.sections import InputSpec
from qpipe.worker.analysis import scoring
from qpipe.worker.frontend import loader
from qpipe.worker.ir import eager, graphs, origins, qdq
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.process import failure, tracer, usercode

_PROBES = 3


def run(job: Export, out: Path) -> ExportFacts:
    usercode.seed(job.seed)
    torch.backends.mha.set_fastpath_enabled(False)  # it would export as one opaque operator
    with tracer.TRACER.watching(job.model.source):
        model = loader.load(job.model)
        leaves, structure = pytree.tree_flatten((model.args, model.kwargs))
        leaves = [_plain(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        examples = eager.tensors(leaves)

        def call(*tensors: Tensor) -> Any:
            given = iter(tensors)
            args, kwargs = pytree.tree_unflatten(
                [next(given) if isinstance(x, Tensor) else x for x in leaves], structure
            )
            result = model.module(*args, **kwargs)
            _register_dataclass(result)
            results.append(result)
            return result

        results: list[Any] = []
        probes = list(_probes(examples))
        try:
            expected = list(eager.run(model.module, probes, call))
        except Exception as error:
            raise _on_declared_inputs(error, job.model.inputs) from None
        if not expected[0]:
            raise UsageError("the model returns no tensor", key=("model", "source"))
        module = graphs.unlift(
            torch.export.export(model.module, *pytree.tree_unflatten(leaves, structure), strict=False)
        )

    _keep_only_tensors(module)
    _spare_inputs(module)
    for node in graphs.calls(module, "detach"):
        if graphs.mutates(node):  # follows each `torch.tensor(...)`, and would make the constant look like state
            Builder(node).replace(graphs.source(node))
    module.recompile()
    origins.stamp(module, _source_line)
    graphs.save(graphs.export(module), out)
    declared = [declared.name for declared in job.model.inputs]
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    return ExportFacts(
        inputs=_ports([given or name for given, name in zip(declared or names, names, strict=True)], examples),
        outputs=_ports(_output_names(results[0]), expected[0]),
        sqnr_db=scoring.rewrite_sqnr(expected, eager.run(module, probes)),
        state=graphs.live_state(module),
        modules={name: type(part).__name__ for name, part in model.module.named_modules()} | _traced_modules(module),
        quantized=any(map(qdq.is_dequantize, module.graph.nodes)),
        example_peaks=[float(x.float().abs().max()) for x in examples] if model.gave_examples else None,
        preprocess=model.preprocess,
    )


def _on_declared_inputs(error: Exception, inputs: list[InputSpec]) -> QpipeError:
    """A model that fails on its first call has most often been given the wrong shape."""
    explained = failure.explain(error)
    if inputs:
        declared = listing(f"{x.dtype}{x.shape}" for x in inputs)
        explained.message = f"the model fails on the declared inputs, {declared}: {explained.message}"
        explained.hint, explained.key = "check each shape and dtype under `model.inputs`", ("model", "inputs")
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


def _probes(examples: eager.Sample) -> Iterator[eager.Sample]:
    """The examples, then others like them. Values that the graph has baked in show up on those."""
    yield examples
    for _ in range(_PROBES - 1):
        yield tuple(
            x * torch.rand_like(x) + (0 if x.any() else torch.rand_like(x)) if x.is_floating_point() else x
            for x in examples
        )


def _register_dataclass(result: Any) -> None:
    if dataclasses.is_dataclass(result) and type(result) not in pytree.SUPPORTED_NODES:
        torch.export.register_dataclass(type(result))


def _keep_only_tensors(module: GraphModule) -> None:
    """Numbers and None among the arguments and results are constants of the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        if not isinstance(graphs.value(node), Tensor):
            module.graph.erase_node(node)
    output = module.graph.output_node()
    if isinstance(output.args[0], tuple | list):
        output.args = (tuple(result for result in output.args[0] if isinstance(result, torch.fx.Node)),)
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


def _ports(names: list[str], tensors: eager.Sample) -> list[Port]:
    return [
        Port(name=name, shape=list(x.shape), dtype=graphs.dtype_name(x.dtype))
        for name, x in zip(names, tensors, strict=True)
    ]


def _traced_modules(module: GraphModule) -> dict[str, str]:
    """A .pt2 has no modules left, but its nodes remember them."""
    stacks = [entry for node in module.graph.nodes for entry in node.meta.get("nn_module_stack", {}).values()]
    return {path: str(kind).rpartition(".")[2].strip("'>") for path, kind in stacks}
