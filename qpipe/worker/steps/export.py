"""Captures the model as a graph, saves it, and compares the saved graph with the module."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch
from torch.fx import GraphModule

from qpipe.errors import UsageError, listing
from qpipe.facts import FORWARD
from qpipe.facts.model import ExportFacts
from qpipe.facts.signature import ProgramSignature
from qpipe.jobs import IMPORTED, LINES, Artifact, Export
from qpipe.worker.analysis import probing
from qpipe.worker.frontend import detectors, ending, feeding, loader
from qpipe.worker.frontend.capture import Capture
from qpipe.worker.frontend.draws import Draws
from qpipe.worker.frontend.python_state import Call, PythonState
from qpipe.worker.ir import graphs, iterations, names, qdq
from qpipe.worker.process import usercode


def run(job: Export, out: Path) -> ExportFacts:
    usercode.seed(job.seed)
    torch.backends.mha.set_fastpath_enabled(False)  # it would export as one opaque operator
    with usercode.running(job.model.source), ExitStack() as patches:
        draws = Draws(job.seed)
        with nullcontext() if job.model.is_imported else draws:  # a lazy layer draws its weights in its first call
            model = loader.load(job.model)
            patches.enter_context(detectors.exportable())
            state = PythonState(model.module)
            captures = {FORWARD: Capture(FORWARD, ending.ended(model, job.model.until), job.model.inputs)}
        if not captures[FORWARD].results:
            raise UsageError("the model returns no tensor", key=("model", "source"))
        captures |= {x.name: Capture(x.name, loader.method(model, x.name, x.inputs), x.inputs) for x in job.methods}
        in_python = state.examine({name: _calls(x) for name, x in captures.items()}, captures[FORWARD].results)
        with _blaming(in_python):
            methods = {}
            for name, capture in captures.items():
                # With gradients on, a method under `torch.no_grad` would be a graph within the graph.
                with torch.set_grad_enabled(not (job.methods or job.feeds)):
                    methods[name] = capture.graph()
                state.restore()
            inputs = [port for name, capture in captures.items() for port in capture.inputs(methods[name])]
            outputs = [port for name, capture in captures.items() for port in capture.outputs(methods[name])]
            signature = feeding.tied(
                ProgramSignature(methods=list(captures), inputs=inputs, outputs=outputs), job.feeds
            )
            fed = set(job.feeds.values())
            untied = [feeding.untied(graph, signature.only(name), fed) for name, graph in methods.items()]
            module = _joined(model.module, methods, signature) if iterations.is_needed(signature) else methods[FORWARD]
            graphs.save(graphs.export(module), out)
            saved = graphs.unlift(graphs.load(Artifact(out, identity="")))  # as every later step will get it
            if any(capture.padded for capture in captures.values()):
                patches.enter_context(detectors.StableOrder())  # type: ignore[no-untyped-call]
            agreement = probing.compare(model.module, captures, saved, signature)
            runtime = (
                probing.on_the_runtime(model.imported, captures[FORWARD].examples, saved) if model.imported else None
            )

    (out / LINES).write_text(json.dumps({name: x for own in captures.values() for name, x in own.lines.items()}))
    if (is_quantized := any(map(qdq.is_dequantize, module.graph.nodes))) and model.imported:
        (out / IMPORTED).write_bytes(model.imported.whole())
    peaks = [float(x.float().abs().max()) for x in captures[FORWARD].examples]
    return ExportFacts(
        **dict(signature),
        sqnr_db=agreement.outputs,
        buffers_db=agreement.buffers,
        python_state=in_python,
        drawn=draws.forgotten(module, job.model),
        state=list(map(names.decoded, graphs.live_state(module))),
        writers={names.decoded(x): own for x, own in iterations.state_writers(methods).items()} if job.methods else {},
        untied={output: name for pairs in untied for output, name in pairs.items()},
        modules={name: type(part).__name__ for name, part in model.module.named_modules()} | _traced_modules(module),
        quantized=is_quantized,
        example_peaks=peaks + [0] * (len(inputs) - len(peaks)) if model.gave_examples else None,
        preprocess=model.preprocess,
        runtime=runtime,
        detections=detectors.tables(saved),
    )


def _calls(capture: Capture) -> Call:
    inputs = [capture.examples, probing.like(capture.examples), probing.like(capture.examples)]
    return lambda number: capture(*inputs[number])


@contextmanager
def _blaming(python_state: list[str]) -> Iterator[None]:
    """Blames a failed export on any state in Python. If the export succeeds, `export-mismatch` reports that state."""
    try:
        yield
    except Exception as error:
        if not python_state:
            raise
        message, hint = f"the model keeps state in Python, in {listing(python_state)}", "keep it in registered buffers"
        raise UsageError(message, hint=hint, key=("model", "source")) from error


def _joined(model: torch.nn.Module, methods: dict[str, GraphModule], signature: ProgramSignature) -> GraphModule:
    for graph in methods.values():
        iterations.plain_writes(graph)
    writing = {name for writers in iterations.state_writers(methods).values() for name in writers}
    for name in signature.methods:
        if name not in writing and not signature.only(name).outputs:
            hint = "state has to be in buffers, from `register_buffer`, that some method reads"
            raise UsageError(f"{name} returns no tensor, and changes no state", hint=hint, key=("methods", name))
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return graphs.unlift(
        graphs.export(iterations.join(methods, signature, {names.encoded(name) for name, _ in tensors}))
    )


def _traced_modules(module: GraphModule) -> dict[str, str]:
    """Reads the modules' classes from the nodes, since a model from a .pt2 file has no modules left."""
    stacks = [entry for node in module.graph.nodes for entry in node.meta.get("nn_module_stack", {}).values()]
    return {names.decoded(path): str(kind).rpartition(".")[2].strip("'>") for path, kind in stacks}
