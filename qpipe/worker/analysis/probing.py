"""Compares the exported graph with the module, on inputs that are made from the examples."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from qpipe.errors import QpipeError
from qpipe.facts.model import FileRuntime
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.analysis import scoring
from qpipe.worker.frontend import files
from qpipe.worker.frontend.capture import Capture
from qpipe.worker.frontend.data import script
from qpipe.worker.ir import eager, graphs, handovers, names, qdq
from qpipe.worker.ir.caller import Caller
from qpipe.worker.ir.handovers import RESTART

_LIKE_THE_EXAMPLES = 2
_SIGMOID_ERROR = 2**-22
_GAINS = (256, 1 / 256)


@dataclass
class Agreement:
    """Holds the graph's SQNR against the module, on the inputs where it is lowest."""

    outputs: list[float]
    buffers: dict[str, float]
    """This has the buffers that differ after some call. An output may show that only much later, as in a delay line."""


def like(examples: eager.Sample) -> eager.Sample:
    """Draws other values within the range of the examples."""
    return tuple(
        x * torch.rand_like(x) + (0 if x.any() else torch.rand_like(x)) if x.is_floating_point() else x
        for x in examples
    )


def compare(
    module: nn.Module, captures: Mapping[str, Capture], graph: GraphModule, signature: ProgramSignature
) -> Agreement:
    examples = tuple(x for capture in captures.values() for x in capture.examples)
    stored = {names.decoded(str(node.target)): node for node in graph.graph.find_nodes(op="get_attr")}
    buffers = [name for name, _ in module.named_buffers(remove_duplicate=False) if name in stored]

    def on_the_graph(*inputs: Tensor) -> eager.Sample:
        return *eager.tensors(graph(*inputs)), *(graphs.attribute(graph, stored[name]) for name in buffers)

    def on(probes: list[eager.Sample]) -> list[float]:
        restore = eager.remembered(module)
        caller = Caller(signature, lambda name, inputs: captures[name](*inputs), restore)
        try:
            with torch.no_grad():
                expected = [
                    (*caller(x, eager.event_of(x)), *(module.get_buffer(y).clone() for y in buffers)) for x in probes
                ]
        finally:
            restore()
        return scoring.rewrite_sqnr(expected, eager.run(graph, probes, on_the_graph))

    least = on(list(_near(examples, signature)))
    for gain in _GAINS:
        with suppress(QpipeError):  # the module may be right to reject such inputs
            least = list(map(min, least, on([tuple(_far(x, gain) for x in examples)])))
    of_buffers = zip(buffers, least[len(signature.outputs) :], strict=True)
    return Agreement(least[: len(signature.outputs)], {name: db for name, db in of_buffers if db < scoring.EXACT_DB})


def _near(examples: eager.Sample, signature: ProgramSignature) -> Iterator[eager.Sample]:
    """Yields the examples, at other sizes too, then others like them, and one after each method such as `reset`."""
    yield examples
    yield from script.at_other_sizes(signature, [examples])
    for event in (*[0] * _LIKE_THE_EXAMPLES, *range(1, len(signature.commands) + 1)):
        yield eager.with_event(like(examples), event)


def _far(example: Tensor, gain: float) -> Tensor:
    """Draws much larger or smaller values of both signs, and other masks and indices.

    Code that export skips, as under `if not torch.compiler.is_exporting()`, may act on those alone.
    """
    if example.is_floating_point() or example.is_complex():
        return torch.randn_like(example) * gain * (float(example.abs().mean()) or 1)
    return torch.randint_like(example, max(int(example.max()) if example.numel() else 0, 1) + 1)


def on_the_runtime(imported: files.ImportedFile, examples: eager.Sample, graph: GraphModule) -> FileRuntime:
    """Compares the graph with the runtime of the file that it was read from, over several calls."""
    calls = [examples, *(like(examples) for _ in range(_LIKE_THE_EXAMPLES)), tuple(_far(x, 1) for x in examples)]
    runtime = imported.runtime
    try:
        expected = list(files.on_the_runtime(runtime, imported.whole(), calls))
    except files.RuntimeRefusal as refusal:
        return runtime.model_copy(update={"refusal": str(refusal)})
    if any(map(qdq.is_conversion, graph.graph.nodes)):
        return runtime
    # With feeds, the graph takes the data's value for a fed input only at a restart.
    actual = list(eager.run(graph, (eager.with_event(x, RESTART if handovers.calls(graph) else 0) for x in calls)))
    if graphs.calls(graph, "sigmoid"):
        actual = [tuple(map(_past_the_sigmoids_error, *pair)) for pair in zip(expected, actual, strict=True)]
    return runtime.model_copy(update={"sqnr_db": scoring.rewrite_sqnr(expected, actual)})


def _past_the_sigmoids_error(expected: Tensor, actual: Tensor) -> Tensor:
    """onnxruntime's sigmoid has an absolute error, which is all that there is of a probability near 0."""
    if not actual.is_floating_point() or expected.shape != actual.shape:
        return actual
    return torch.where((expected - actual).abs() <= _SIGMOID_ERROR, expected, actual)
