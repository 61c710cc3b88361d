"""Per layer: the error, the saturation, where it runs, and its cycles."""

from collections import Counter
from pathlib import Path

from torch.fx import Node

from qpipe import targets
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import Layer, TraceFacts
from qpipe.facts.program import Instruction, ProgramFacts
from qpipe.jobs import DELEGATES, PROGRAM, Trace
from qpipe.worker.analysis import divergence
from qpipe.worker.analysis.saturation import Saturation
from qpipe.worker.analysis.sensitivity import Attribution, call_ids
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs
from qpipe.worker.pte import support
from qpipe.worker.pte.file import Pte
from qpipe.worker.runtime import execution

_SAMPLES = 8
_WORST = 3


def run(job: Trace, out: Path) -> TraceFacts:
    program, lowered = job.program.facts(ProgramFacts), job.lower.facts(LowerFacts)
    quantized = eager.with_weights_dequantized(graphs.unlift(graphs.load(job.quantize)))
    attribution, series = (
        Attribution(graphs.unlift(graphs.load(job.export)), quantized),
        Series(job.samples.folder / "inputs"),
    )
    # The work grows with the square of the depth.
    samples = list(series.first(_SAMPLES if len(attribution.watched) < 40 else _SAMPLES // 4))
    errors = attribution.measure(samples)
    worst = sorted(errors, key=lambda name: errors[name].alone_db)[:_WORST]
    weights = attribution.measure(samples, worst) if worst else {}
    shares = {
        attribution.watched[node]: share
        for node, share in Saturation(quantized, series).shares().items()
        if node in attribution.watched
    }
    places, cycles = _places(program, lowered), _cycles(job, program, lowered)

    layers = []
    for members, inputs in _layers(attribution):
        last = members[-1]
        layers.append(
            Layer(
                members=list(map(attribution.origin, members)),
                inputs=inputs,
                runs_on="input"
                if last.startswith("input ")
                else next((places[name] for name in members if name in places), "free"),
                accumulated_db=errors[last].accumulated.db if last in errors else None,
                alone_db=errors[last].alone_db if last in errors else None,
                weights_db=weights[last].alone_db if last in weights else None,
                saturation=shares.get(last),
                cycles=sum(cycles[name] for name in members) if any(name in cycles for name in members) else None,
            )
        )
    facts = TraceFacts(samples=len(samples), layers=layers)
    if job.diverges and (steps := divergence.first(execution.program_of(job), program, lowered, quantized, samples[0])):
        placed = [lowered.placements[step.index] for step in steps if step.index in lowered.placements]
        diverging = list(dict.fromkeys(origin for placement in placed for origin in placement.origins))
        return facts.model_copy(update={"divergence": " or ".join(map(_named, steps)), "diverging": diverging})
    return facts


def _named(step: Instruction) -> str:
    what = f"partition {step.delegate} ({step.op})" if step.delegate is not None else f"the kernel {step.op}"
    return f"{what}, instruction {step.index}"


def _layers(attribution: Attribution) -> list[tuple[list[str], list[str]]]:
    """Each layer's calls, and the layers that feed it. A call with no Q of its own joins the activation after it."""
    ids, fixed = call_ids(attribution.exported), graphs.constants(attribution.exported)
    quantized, layer_of = set(attribution.watched.values()), dict[Node, Node]()
    members: dict[Node, list[Node]] = {}
    for node in (node for node in ids if node not in fixed and (graphs.value(node) is not None)):
        source = graphs.source(node) if node.all_input_nodes else None
        follows = graphs.clamp_bounds(node) or graphs.is_call(node, "batch_norm", "getitem", "hardsigmoid")
        joins = (
            follows
            and source in layer_of
            and source.op != "placeholder"
            and len(source.users) == 1
            and ids[source] not in quantized
        )
        layer_of[node] = layer_of[source] if joins and source else node
        members.setdefault(layer_of[node], []).append(node)
    return [
        (
            [ids[node] for node in nodes],
            list(dict.fromkeys(ids[layer_of[x]] for x in first.all_input_nodes if x in layer_of)),
        )
        for first, nodes in members.items()
    ]


def _place(step: Instruction) -> str:
    if step.delegate is not None:
        return targets.delegate_kind(step.op).place
    return "cpu-float" if any(tensor.is_float for tensor in step.reads) else "cpu-int"


def _places(program: ProgramFacts, lowered: LowerFacts) -> dict[str, str]:
    """A call that is split goes by its slowest part."""
    steps = [step for step in program.main.instructions if step.index in lowered.placements and not step.converts]
    steps.sort(key=lambda step: ("delegate", "npu", "cpu-int", "cpu-float").index(_place(step)))
    return {origin.node: _place(step) for step in steps for origin in lowered.placements[step.index].origins}


def _cycles(job: Trace, program: ProgramFacts, lowered: LowerFacts) -> Counter[str]:
    """By call. A compiler names each of its operators after a tensor, at times with a suffix of its own."""
    cycles = Counter[str]()
    payloads = Pte((job.program.folder / PROGRAM).read_bytes()).payloads(job.program.folder / DELEGATES)
    for step in program.main.instructions:
        if step.delegate is None or step.index not in lowered.placements:
            continue
        names = lowered.placements[step.index].tensors
        for result, count in support.for_delegate(step.op).cycles_by_tensor(payloads[step.delegate]):
            if tensor := max((name for name in names if f"{result}_".startswith(f"{name}_")), key=len, default=None):
                cycles[names[tensor]] += count
    return cycles
