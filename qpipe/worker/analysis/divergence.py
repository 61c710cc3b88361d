"""Finds the first instruction of a program whose result is not the quantized graph's."""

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
from qpipe.worker.runtime.executable import Executable

_LARGEST_DISTANCE = 0.3
"""Rounding moves single codes, but hardly moves their sorted order on average."""


def first(
    program: Executable, facts: ProgramFacts, lowered: LowerFacts, quantized: GraphModule, sample: eager.Sample
) -> list[Instruction]:
    """Returns the first instruction whose result is wrong, after any that feed it through unobservable tensors.

    The program's layout differs from the graph's, so tensors are compared with their elements sorted.
    """
    seen = _observe(program, facts, lowered, interface.encode(sample, lowered.inputs))
    quantizers = sensitivity.results_by_call(quantized)
    (codes,) = eager.run(eager.revealing(quantized, list(quantizers.values())), [sample])
    expected = dict(zip(quantizers.values(), codes, strict=True))
    unseen = None
    for instruction in (x for x in facts.instructions() if x.method in seen):
        if instruction.dequantizes or not (placement := lowered.placement(instruction)):
            continue
        calls, values = {origin.node for origin in placement.origins}, seen[instruction.method]
        # A Q of its own belongs to a neighbouring call, whose result it need not be.
        results = expected if instruction.converts else _results_of(calls, quantized, quantizers)
        candidates = [expected[node] for node in results]
        distances = [_distance(values[x.base], candidates) for x in instruction.writes if x.base in values]
        if any(distance is not None and distance > _LARGEST_DISTANCE for distance in distances):
            return _with_hidden_sources(instruction, facts.only(instruction.method).main, values)
        if all(distance is None for distance in distances) and not instruction.converts:
            unseen = unseen or instruction
    if unseen:
        return [unseen]
    delegates = [x for x in facts.instructions() if x.delegate is not None]
    return delegates if len(delegates) == 1 else []


def _with_hidden_sources(last: Instruction, method: Method, seen: dict[int, Tensor]) -> list[Instruction]:
    chain = [last]
    for instruction in reversed([x for x in method.instructions if x.index < last.index]):
        hidden = {x.base for x in instruction.writes if x.base not in seen}
        if any(x.base in hidden for later in chain for x in later.reads):
            chain.insert(0, instruction)
    return chain


def _results_of(calls: set[str], quantized: GraphModule, quantizers: dict[str, Node]) -> Iterator[Node]:
    """Yields the Q that ends each of the calls, or ends the activation that the call was fused with."""
    for node, name in sensitivity.call_ids(quantized).items():
        if name in calls:
            after = graphs.reachable(node, lambda x: [] if qdq.is_quantize(x) else list(x.users))
            yield from (x for x in after if x in quantizers.values())


def _distance(actual: Tensor, candidates: list[Tensor]) -> float | None:
    alike = [x for x in candidates if x.numel() == actual.numel() and x.dtype == actual.dtype]
    unit = 256 if actual.dtype == torch.int16 else 1
    ordered = actual.flatten().sort().values.float()
    return min((float((x.flatten().sort().values - ordered).abs().mean()) / unit for x in alike), default=None)


def _observe(
    program: Executable, facts: ProgramFacts, signature: ProgramSignature, inputs: list[Tensor]
) -> dict[str, dict[int, Tensor]]:
    """Runs one iteration, and returns by method the outputs and every tensor that the host can read."""
    seen: dict[str, dict[int, Tensor]] = {}

    def watch(instruction: Instruction, values: list[Any]) -> None:
        declared = list(instruction.tensors.values()) or [*instruction.reads, *instruction.writes]
        tensors = (value for value in values if isinstance(value, Tensor))
        now = {x.base: value.clone() for x, value in zip(declared, tensors, strict=False)}
        seen[instruction.method] = now | seen.get(instruction.method, {})

    program.load_watched(facts.methods, watch)
    results = iter(program.caller(signature)(inputs))
    return {
        method.name: {x.base: value for x, value in zip(method.outputs, results, strict=False)}
        | seen.get(method.name, {})
        for method in facts.methods
        if method.name not in signature.commands
    }
