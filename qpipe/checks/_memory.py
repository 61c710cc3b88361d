"""Explains a program that takes too much RAM, by what is alive when its memories are fullest."""

from collections.abc import Iterator

from qpipe.checks._base import Detail, Evidence, Finding
from qpipe.facts import Origin, lifetimes
from qpipe.facts.diagnosis import LiveTensor, Peak, ScratchFacts
from qpipe.facts.lifetimes import Life
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import Instruction, Method, ProgramFacts

_SHOWN = 5
_NOTICEABLE = 0.2
"""A second memory is described if it is at least this share of the largest."""


def explained(finding: Finding, evidence: Evidence) -> Finding:
    scratch = evidence.get(ScratchFacts)
    peaks = sorted(
        [*filter(None, [_of_the_arena(evidence)]), *(scratch.peaks if scratch else ())], key=lambda x: -x.bytes
    )
    if not peaks:
        return finding
    details = [x for peak in peaks if peak.bytes >= _NOTICEABLE * peaks[0].bytes for x in _details(peak, evidence)]
    return finding.model_copy(update={"details": details})


def _details(peak: Peak, evidence: Evidence) -> Iterator[Detail]:
    first = next(iter(peak.layers), None)
    layers = first.op if first else peak.call
    if len(peak.layers) > 1:
        layers += f" and the layers up to {peak.layers[-1].op} ({peak.layers[-1]})"
    method = f" of {peak.method}" if len(evidence[ProgramFacts].methods) > 1 else ""
    yield Detail(message=f"{peak.memory} is fullest at {layers}{method}, with {peak.bytes:,} bytes alive", origin=first)
    tensors = sorted(peak.tensors, key=lambda x: -x.bytes)
    for tensor in tensors[:_SHOWN]:
        yield Detail(message=f"{tensor.bytes:,} bytes are {tensor.what}", origin=tensor.origin)
    if rest := tensors[_SHOWN:]:
        yield Detail(message=f"{sum(x.bytes for x in rest):,} bytes are {len(rest)} more")


def _fullest(program: ProgramFacts) -> tuple[int, Method, Instruction, list[Life]] | None:
    moments = (
        (lifetimes.covered((program.offset(x.tensor), x.tensor.bytes) for x in alive), method, call, alive)
        for method, lives in ((method, lifetimes.lives(method)) for method in program.methods)
        for call in method.instructions
        if (alive := [x for x in lives if x.start <= call.index <= x.end])
    )
    return max(moments, key=lambda moment: moment[0], default=None)


def _of_the_arena(evidence: Evidence) -> Peak | None:
    if not (fullest := _fullest(evidence[ProgramFacts])):
        return None
    size, method, call, alive = fullest
    tensors = [_described(life, method, evidence) for life in alive]
    name = f"the conversion {'from' if call.writes[0].is_float else 'to'} integers" if _converts(call) else call.name
    layers = _layers(call, evidence)
    if not layers and (source := _source(call, method, evidence)):
        name += f" of the result of {source.op} ({source})"
    return Peak(memory="the arena", method=method.name, bytes=size, layers=layers, call=name, tensors=tensors)


def _converts(call: Instruction) -> bool:
    """A generated kernel's name does not tell."""
    if call.kernel and call.delegate is None and not call.kernel.macs and call.kernel.is_exact and len(call.reads) == 1:
        return call.reads[0].is_float != call.writes[0].is_float
    return call.converts


def _layers(call: Instruction, evidence: Evidence) -> list[Origin]:
    """Lists the layers of a call, without the activations that are fused into them."""
    if _converts(call):  # which has the origin of some neighbour
        return []
    if call.kernel and call.delegate is None:
        return list(dict.fromkeys(part.origins[0] for part in call.kernel.parts if part.origins))
    return evidence.placement(call).origins


def _source(call: Instruction, method: Method, evidence: Evidence) -> Origin | None:
    """Finds the layer whose result reaches a call that is none of the model's, such as a transpose."""
    wanted = call.reads[:1]
    for earlier in reversed(method.instructions[: method.instructions.index(call)]):
        if any(x.base == y.base for x in wanted for y in earlier.writes):
            if layers := _layers(earlier, evidence):
                return layers[-1]
            wanted = earlier.reads[:1]
    return None


def _described(life: Life, method: Method, evidence: Evidence) -> LiveTensor:
    what, origin, tensor = life.label, None, life.tensor
    if lowered := evidence.get(LowerFacts):
        own = lowered.only(method.name)
        sides = ("input", own.inputs, method.inputs), ("output", own.outputs, method.outputs)
        ports = {x.base: f'{side} "{y.name}"' for side, ys, xs in sides for y, x in zip(ys, xs, strict=False)}
        if life.writer and (layers := _layers(life.writer, evidence)):
            origin, what = layers[-1], what.replace(life.writer.name, layers[-1].op)
        elif life.writer and (origin := _source(life.writer, method, evidence)):
            what = f"the result of {origin.op}, after {'a conversion' if _converts(life.writer) else life.writer.name}"
        if life.writer and _converts(life.writer) and life.writer.reads[0].base in ports:
            what = f"the codes of {ports[life.writer.reads[0].base]}"
        what = ports.get(tensor.base, what)
    return LiveTensor(what=f"{what}, {tensor}", origin=origin, bytes=tensor.bytes)


def advice(evidence: Evidence) -> str:
    """Suggests only what would free some of the peak, and what the spec does not have."""
    program, target, settings = evidence[ProgramFacts], evidence.target, []
    _, method, _, alive = _fullest(program) or (0, program.main, None, [])
    ports = {x.base for x in (*method.inputs, *method.outputs) if x.is_float}
    if any(life.tensor.base in ports for life in alive) and "int8" in target.kind.io and _may_have_codes(evidence):
        settings.append("quantizer: {io: int8}")
    has_overlay = program.overlay or (not evidence.is_audit and evidence.spec.firmware.overlay)
    if program.scratch_bytes and not has_overlay and not program.firmware:
        settings.append("firmware: {overlay: true}")
    smaller = "make the tensors at the peak smaller"
    return f"try {' or '.join(settings)}, or {smaller}" if settings else smaller


def _may_have_codes(evidence: Evidence) -> bool:
    return evidence.is_audit or bool(evidence.spec.quantization and evidence.spec.quantization.io == "float")
