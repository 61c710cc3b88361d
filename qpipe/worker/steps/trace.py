"""Adds to each measured layer where it runs and its cycles, and finds where a wrong program first diverges."""

from collections import Counter
from pathlib import Path

from qpipe import targets
from qpipe.facts import FORWARD
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import Layer, SensitivityFacts, TraceFacts
from qpipe.facts.program import Instruction, ProgramFacts
from qpipe.jobs import DELEGATES, PROGRAM, Trace
from qpipe.worker.analysis import divergence, layer_costs
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte import contents, support
from qpipe.worker.pte.file import Pte
from qpipe.worker.quantize import pixels
from qpipe.worker.runtime import execution


def run(job: Trace, out: Path) -> TraceFacts:
    program, lowered = job.program.facts(ProgramFacts), job.lower.facts(LowerFacts)
    places = _places(program, lowered)
    cycles = _cycles(job, program, lowered) if program.delegates else Counter[str]()
    owners = {f"input {index}": port.method for index, port in enumerate(lowered.inputs)}
    measured = job.sensitivity.facts(SensitivityFacts)

    kernel_costs = layer_costs.by_layer(program, measured.layers)

    def placed(layer: Layer) -> Layer:
        calls = [origin.node for origin in layer.members if origin.op != "input"]
        counts = [cycles[call] for call in calls if call in cycles]
        runs_on = next((places[call] for call in calls if call in places), layer.runs_on)
        method = owners.get(layer.id, layer.members[0].method)
        figures = kernel_costs.get(layer.id) or {"cycles": sum(counts) if counts else None}
        latency = figures["cycles"] / job.clock * 1000 if figures["cycles"] and job.clock else None
        return layer.model_copy(update={"runs_on": runs_on, "method": method, "latency_ms": latency, **figures})

    arena = list(layer_costs.residences(program)) if program.firmware else []
    facts = TraceFacts(samples=measured.samples, layers=list(map(placed, measured.layers)), arena=arena)
    if not job.diverges:
        return facts
    quantized = pixels.quantized_model(job.quantize)
    sample = tuple(Series(job.samples.folder / "inputs")[0])
    if suspects := divergence.first(execution.program_of(job), program, lowered, quantized, sample):
        names = " or ".join(map(_named, suspects))
        return facts.model_copy(update={"divergence": names, "diverging": lowered.origins(suspects)})
    return facts


def _named(call: Instruction) -> str:
    what = f"the kernel {call.op}" if call.delegate is None else f"partition {call.delegate} ({call.op})"
    return f"{what}, instruction {call.index}" + ("" if call.method == FORWARD else f" of {call.method}")


def _place(instruction: Instruction) -> str:
    if instruction.delegate is not None:
        return targets.delegate_kind(instruction.op).place
    if instruction.kernel:
        return "cpu-int" if instruction.kernel.is_exact else "cpu-float"
    return "cpu-float" if any(tensor.is_float for tensor in instruction.reads) else "cpu-int"


def _places(program: ProgramFacts, lowered: LowerFacts) -> dict[str, str]:
    """Says where each call runs. One that is split goes by its slowest part."""
    calls = [call for call in program.instructions() if not call.converts]
    calls.sort(key=lambda call: ("delegate", "npu", "cpu-int", "cpu-float").index(_place(call)))
    return {x.node: _place(call) for call in calls for x in lowered.origins([call])}


def _cycles(job: Trace, program: ProgramFacts, lowered: LowerFacts) -> Counter[str]:
    """Sums the cycles by call. A compiler names each of its operators after a tensor."""
    cycles = Counter[str]()
    pte = Pte((job.program.folder / PROGRAM).read_bytes())
    payloads, program = (
        pte.payloads(job.program.folder / DELEGATES),
        contents.describe(pte) if program.firmware else program,
    )
    for instruction in program.instructions():
        if instruction.delegate is None or not (placement := lowered.placement(instruction)):
            continue
        payload = payloads[program.delegate_number(instruction)]
        for result, count in support.for_delegate(instruction.op).cycles_by_tensor(payload):
            if call := placement.call_of(result):
                cycles[call] += count
    return cycles
