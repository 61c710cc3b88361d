from collections.abc import Iterator
from typing import Annotated

from qpipe import targets
from qpipe.checks import _refusals
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts import Origin
from qpipe.facts.model import LowerFacts, QuantizeFacts
from qpipe.facts.operators import (
    CHOICES,
    CODED_EMBEDDINGS,
    DATA_MOVEMENT,
    MATRIX_PRODUCTS,
    PICKS,
    plain_name,
    same_operator,
)
from qpipe.facts.program import Instruction, Method, ProgramFacts
from qpipe.spec.fields import Listed
from qpipe.targets import Target


class CpuFallback(Check):
    """On an integer target, nothing runs in float or outside the accelerator, unless the spec asks for it.

    An operator that cannot be quantized, or handed to a delegate (a backend such as the NPU), silently falls back to
    one of ExecuTorch's portable CPU kernels. That can be a hundred times slower, needs float kernels in the firmware,
    and splits the NPU's work. Conversions at the program's inputs and outputs do not count. Nor does an embedding, or
    an `argmax`, a comparison or an access by index that works on integers, unless it lies between two delegates.

    A convolution, a matrix product, an operator without any kernel, and an accelerator with nothing to do are errors.
    The rest are warnings, which are left out for `scheme: dynamic`, since that uses float by design.

    Each finding says why: the reason of the fix that declined the operator, of the partitioner, or of the quantizer.
    Replace the operator with one that the target supports, or accept it under `allow`.
    """

    name = "cpu-fallback"

    allow: Annotated[list[str], Listed] = []
    """These operators may fall back. Name them as in the model or as in ExecuTorch's edge graph."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        target, program = evidence.target.kind, evidence[ProgramFacts]
        if not target.delegates and not (target.schemes and (evidence.is_audit or evidence.spec.quantization)):
            raise Skip("a float build for the CPU has nothing to fall back from")
        by_origin: dict[tuple[str, Origin | str], list[Instruction]] = {}
        for method in program.methods:
            for call in _fallbacks(method, target):
                origin = evidence.origin(call)
                names = [call.name, *([origin.op] if origin else [])]
                allowed = any(same_operator(name, entry) for name in names for entry in self.allow)
                if not (allowed or evidence.placement(call).requested):
                    by_origin.setdefault((method.name, origin or call.op), []).append(call)
        if by_origin and target.delegates and not program.delegates:
            yield Finding(
                message=f"nothing is delegated, so {evidence.target.name} has nothing to do",
                why="the whole model runs on the CPU",
                hint="see the other cpu-fallback findings for what was refused",
            )
        quantized = evidence.get(QuantizeFacts)
        for repair in (x for x in (quantized.repairs if quantized else ()) if x.fix == "wide-recurrence"):
            yield Finding(
                severity="warning",
                message="the 16-bit parts of a layer with state run in float on the CPU",
                why="ExecuTorch has no Cortex-M kernel for 16 bits",
                hint="`runtime: standalone` computes them in integers",
                origin=repair.origin,
            )
        is_float_by_design = not evidence.is_audit and evidence.spec.schemes - {"float"} == {"dynamic"}
        for finding in (_finding(calls, evidence) for calls in by_origin.values()):
            if finding.severity == "error" or not is_float_by_design:
                yield finding


def _fallbacks(method: Method, target: Target) -> Iterator[Instruction]:
    longest = targets.capabilities_of(target).longest_softmax
    edges = {tensor.base for tensor in (*method.inputs, *method.outputs, *method.state)}
    writers = {tensor.base: call for call in method.instructions for tensor in call.writes}
    for call in method.instructions:
        tensors = [*call.reads, *call.writes]
        at_edge = any(tensor.base in edges for tensor in tensors)
        if call.kernel and (call.kernel.in_float or (target.delegates and call.kernel.on_cpu)):
            yield call
        if not call.namespace or call.is_primitive:
            continue
        if call.converts:
            # One beside a float operator is that operator's fault. Two in a row are a requantization in float.
            source = writers.get(call.reads[0].base) if call.reads else None
            if source and source.dequantizes and call.reads[0].base not in edges:
                yield call
        elif plain_name(call.name) in ("copy", "to_dim_order") and at_edge:
            continue  # writes state back, or narrows an int64 input
        elif call.name in CODED_EMBEDDINGS:
            continue
        elif call.name == "_softmax" and longest and call.reads[0].shape[-1:] > [longest]:
            continue  # a repair of the target's kernel, which the report lists
        elif _only_chooses(call):
            if _splits(call, method) and _feeds_a_delegate(call, method):
                yield call
        elif target.delegates or any(tensor.is_float for tensor in tensors):
            yield call


def _only_chooses(call: Instruction) -> bool:
    """Tells whether a call compares or picks integers, or only prepares the masks and indices for that."""
    name, dtypes = plain_name(call.name), {tensor.dtype for tensor in (*call.reads, *call.writes)}
    if name in (*CHOICES, *PICKS):
        return not any(tensor.is_float for tensor in (*call.reads, *call.writes))
    return dtypes == {"bool"} or (name in DATA_MOVEMENT and dtypes == {"int64"})


def _feeds_a_delegate(call: Instruction, method: Method) -> bool:
    results = {tensor.base for tensor in call.writes}
    for later in method.instructions:
        if later.index > call.index and any(tensor.base in results for tensor in later.reads):
            if later.delegate is not None:
                return True
            results |= {tensor.base for tensor in later.writes}
    return False


def _splits(call: Instruction, method: Method) -> bool:
    delegated = [other.index for other in method.instructions if other.delegate is not None]
    return bool(delegated) and delegated[0] < call.index < delegated[-1]


def _reason(calls: list[Instruction], in_float: bool, evidence: Evidence) -> str:
    """Says why an operator fell back. A lowering's reason comes first, since the partitioner sees only what is left."""
    quantized, origin = evidence.get(QuantizeFacts), evidence.origin(calls[0])
    for decline in quantized.declines if quantized and origin else ():
        if decline.origin == origin and decline.fix != "canonical-op":  # that one looks at every operator
            return f'the fix "{decline.fix}" declined, since {decline.why}'
    target, lowered = evidence.target, evidence.get(LowerFacts)
    refusals = [x for call in calls if (x := evidence.placement(call).refusal)]
    takes_float = targets.capabilities_of(target.kind).takes_float
    unquantized = lowered.in_float.get(origin.node) if lowered and origin and in_float and not takes_float else None
    if calls[0].kernel and not unquantized and lowered and origin and origin.node in lowered.refusals:
        refusals = [lowered.refusals[origin.node]]  # the generated kernels took what the NPU had left
    telling = next((x for x in refusals if not _refusals.is_about_floats(x)), None)
    if refusal := telling or (not unquantized and next(iter(refusals), None)):
        return _refusals.in_plain_words(
            refusal, target.name, (x.dtype for call in calls for x in (*call.reads, *call.writes))
        )
    if takes_float and not evidence.is_audit:
        return f"{target.name} has no such operator"
    return unquantized or f"{target.name} has no integer form of it, as it is used here"


def _finding(calls: list[Instruction], evidence: Evidence) -> Finding:
    program, origin = evidence[ProgramFacts], evidence.origin(calls[0])
    kernels = list(dict.fromkeys(origin.op if x.kernel and origin else plain_name(x.name) for x in calls))
    op = origin.op if origin and origin.op != "input" else kernels[0]
    subject = op if kernels == [op] else f"{op} (as {', '.join(kernels)})"
    has_floats = any(x.is_float for call in calls for x in (*call.reads, *call.writes))
    in_float = bool(calls[0].kernel.in_float) if calls[0].kernel else has_floats
    splits = ", splitting the delegated work in two" if _splits(calls[0], program.only(calls[0].method).main) else ""
    heavy = MATRIX_PRODUCTS.intersection(kernels) or any(call.op in program.without_kernel for call in calls)
    accept = f"accept it with checks: {{cpu-fallback: {{allow: [{op}]}}}}"
    return Finding(
        severity="error" if heavy else "warning",
        message=f"{subject} runs {'in float ' if in_float else ''}on the CPU{splits}",
        why=_reason(calls, in_float, evidence),
        hint=f"{evidence.fix_hint() or 'replace it in the model'}, or {accept}",
        origin=origin,
        method=calls[0].method,
    )
