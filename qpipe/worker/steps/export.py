"""Capture the model as a graph, and hold the graph to the module."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.fx import GraphModule

from qpipe.errors import UsageError
from qpipe.facts import FORWARD
from qpipe.facts.model import ExportFacts
from qpipe.facts.signature import Signature
from qpipe.jobs import LINES, Export
from qpipe.worker.analysis import scoring
from qpipe.worker.frontend import feeding, loader
from qpipe.worker.frontend.capture import Capture
from qpipe.worker.frontend.data import script
from qpipe.worker.ir import eager, graphs, qdq, rounds
from qpipe.worker.ir.caller import Caller
from qpipe.worker.process import usercode

_PROBES = 3


def run(job: Export, out: Path) -> ExportFacts:
    usercode.seed(job.seed)
    torch.backends.mha.set_fastpath_enabled(False)  # it would export as one opaque operator
    with usercode.running(job.model.source):
        model = loader.load(job.model)
        captures = {FORWARD: Capture(FORWARD, model, job.model.inputs)}
        if not captures[FORWARD].results:
            raise UsageError("the model returns no tensor", key=("model", "source"))
        captures |= {x.name: Capture(x.name, loader.method(model, x.name, x.inputs), x.inputs) for x in job.methods}
        # With gradients on, a method under `torch.no_grad` would be a graph within the graph.
        with torch.set_grad_enabled(not (job.methods or job.feeds)):
            methods = {name: capture.graph() for name, capture in captures.items()}
        inputs = [port for name, capture in captures.items() for port in capture.inputs(methods[name])]
        outputs = [port for name, capture in captures.items() for port in capture.outputs(methods[name])]
        signature = feeding.tied(Signature(methods=list(captures), inputs=inputs, outputs=outputs), job.feeds)
        probes = list(_probes(tuple(x for capture in captures.values() for x in capture.examples), signature))
        expected = _on_the_module(model.module, captures, signature, probes)

    (out / LINES).write_text(json.dumps({name: x for own in captures.values() for name, x in own.lines.items()}))
    fed = set(job.feeds.values())
    untied = [feeding.untied(graph, signature.only(name), fed) for name, graph in methods.items()]
    module = _joined(model.module, methods, signature) if rounds.is_needed(signature) else methods[FORWARD]
    graphs.save(graphs.export(module), out)
    peaks = [
        float(x.float().abs().max()) if index < len(captures[FORWARD].examples) else 0
        for index, x in enumerate(probes[0])
    ]
    return ExportFacts(
        **dict(signature),
        sqnr_db=scoring.rewrite_sqnr(expected, eager.run(module, probes)),
        state=graphs.live_state(module),
        writers=rounds.state_writers(methods) if job.methods else {},
        untied={output: name for pairs in untied for output, name in pairs.items()},
        modules={name: type(part).__name__ for name, part in model.module.named_modules()} | _traced_modules(module),
        quantized=any(map(qdq.is_dequantize, module.graph.nodes)),
        example_peaks=peaks if model.gave_examples else None,
        preprocess=model.preprocess,
    )


def _probes(examples: eager.Sample, signature: Signature) -> Iterator[eager.Sample]:
    """The examples, at other sizes too, then others like them, and one after each command.

    Values and sizes that the graph has baked in show up on those.
    """
    yield examples
    yield from script.at_other_sizes(signature, [examples])
    for cue in (*[0] * (_PROBES - 1), *range(1, len(signature.commands) + 1)):
        others = (
            x * torch.rand_like(x) + (0 if x.any() else torch.rand_like(x)) if x.is_floating_point() else x
            for x in examples
        )
        yield eager.cued(others, cue)


def _on_the_module(
    module: torch.nn.Module, captures: dict[str, Capture], signature: Signature, probes: list[eager.Sample]
) -> list[eager.Sample]:
    restore = eager.remembered(module)
    caller = Caller(signature, lambda name, inputs: captures[name](*inputs), restore)
    with torch.no_grad():
        results = [tuple(caller(probe, eager.cue_of(probe))) for probe in probes]
    restore()
    return results


def _joined(model: torch.nn.Module, methods: dict[str, GraphModule], signature: Signature) -> GraphModule:
    for graph in methods.values():
        rounds.plain_writes(graph)
    writing = {name for writers in rounds.state_writers(methods).values() for name in writers}
    for name in signature.methods:
        if name not in writing and not signature.only(name).outputs:
            hint = "state has to be in buffers, from `register_buffer`, that some method reads"
            raise UsageError(f"{name} returns no tensor, and changes no state", hint=hint, key=("methods", name))
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return graphs.unlift(graphs.export(rounds.join(methods, signature, dict(tensors))))


def _traced_modules(module: GraphModule) -> dict[str, str]:
    """A .pt2 has no modules left, but its nodes remember them."""
    stacks = [entry for node in module.graph.nodes for entry in node.meta.get("nn_module_stack", {}).values()]
    return {path: str(kind).rpartition(".")[2].strip("'>") for path, kind in stacks}
