"""Find the first instruction of a program whose result is not the quantized graph's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.model import LowerFacts
from qpipe.facts.program import Instruction, Method, ProgramFacts
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.analysis import sensitivity
from qpipe.worker.ir import eager, graphs, qdq
from qpipe.worker.quantize import interface
from qpipe.worker.runtime.bridge import Handler
from qpipe.worker.runtime.program import Program

_STEPS = 0.3
"""Rounding moves single codes, but hardly moves their sorted order on average."""


def first(
    program: Program, facts: ProgramFacts, lowered: LowerFacts, quantized: GraphModule, sample: eager.Sample
) -> list[Instruction]:
    """The first whose result is wrong, after any that feed it through tensors that cannot be seen.

    The program's layout differs from the graph's, so tensors are compared with their elements sorted.
    """
    seen = _observe(program, facts, lowered, interface.encode(sample, lowered.inputs))
    quantizers = sensitivity.results_by_call(quantized)
    (codes,) = eager.run(eager.revealing(quantized, list(quantizers.values())), [sample])
    expected = dict(zip(quantizers.values(), codes, strict=True))
    unseen = None
    for step in (step for step in facts.instructions() if step.method in seen):
        if step.dequantizes or not (placement := lowered.placement(step)):
            continue
        calls, values = {origin.node for origin in placement.origins}, seen[step.method]
        # A Q of its own belongs to a neighbouring call, whose result it need not be.
        results = expected if step.converts else _results_of(calls, quantized, quantizers)
        candidates = [expected[node] for node in results]
        distances = [_distance(values[x.base], candidates) for x in step.writes if x.base in values]
        if any(distance is not None and distance > _STEPS for distance in distances):
            return _with_hidden_sources(step, facts.only(step.method).main, values)
        if all(distance is None for distance in distances) and not step.converts:
            unseen = unseen or step
    delegates = [step for step in facts.instructions() if step.delegate is not None]
    if unseen:
        return [unseen]
    return delegates if len(delegates) == 1 else []


def _with_hidden_sources(last: Instruction, method: Method, seen: dict[int, Tensor]) -> list[Instruction]:
    steps = [last]
    for step in reversed([step for step in method.instructions if step.index < last.index]):
        if {x.base for x in step.writes if x.base not in seen} & {x.base for later in steps for x in later.reads}:
            steps.insert(0, step)
    return steps


def _results_of(calls: set[str], quantized: GraphModule, quantizers: dict[str, Node]) -> Iterator[Node]:
    """The Q that ends each of some calls, or ends the activation that it was fused with."""
    for node, name in sensitivity.call_ids(quantized).items():
        if name in calls:
            after = graphs.reachable(node, lambda x: [] if qdq.is_quantize(x) else list(x.users))
            yield from (x for x in after if x in quantizers.values())


def _distance(actual: Tensor, candidates: list[Tensor]) -> float | None:
    alike = [x for x in candidates if x.numel() == actual.numel() and x.dtype == actual.dtype]
    steps = 256 if actual.dtype == torch.int16 else 1
    ordered = actual.flatten().sort().values.float()
    return min((float((x.flatten().sort().values - ordered).abs().mean()) / steps for x in alike), default=None)


def _observe(
    program: Program, facts: ProgramFacts, signature: ProgramSignature, inputs: list[Tensor]
) -> dict[str, dict[int, Tensor]]:
    """By method: every tensor that a kernel or delegate in Python gets to see in one round, and the outputs."""
    handlers, seen = program.handlers(), dict[str, dict[int, Tensor]]()
    steps = (step for step in facts.instructions() if step.op in handlers and step.method not in signature.commands)

    def watching(handler: Handler) -> Handler:
        def call(blob: bytes, values: list[Any]) -> None:
            step, tensors = next(steps), [value for value in values if isinstance(value, Tensor)]
            declared = list(step.tensors.values()) or [*step.reads, *step.writes]
            try:
                handler(blob, values)
            finally:
                now = {x.base: value.clone() for x, value in zip(declared, tensors, strict=False)}
                seen[step.method] = now | seen.get(step.method, {})

        return call

    program.load({name: watching(handler) for name, handler in handlers.items()})
    results = iter(program.caller(signature)(inputs))
    return {
        method.name: {x.base: value for x, value in zip(method.outputs, results, strict=False)}
        | seen.get(method.name, {})
        for method in facts.methods
        if method.name not in signature.commands
    }
