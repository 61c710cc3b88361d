import math
from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import Delegate, Instruction, ProgramFacts, Slot, Tensor, element_bytes

_SCRATCH_REGION = 1


class DelegateBoundary(Check):
    """The program and each of its delegates agree on the count, type, size and offset of the delegate's arguments.

    A delegate is a part of the model that is compiled for a backend such as the NPU, into a blob with its own table of
    inputs and outputs. Arguments pass as raw memory, by position, and the runtime checks little. When a delegate ends
    on a view, the program can declare float32 where the NPU writes int8, and the next kernel then reads four integers
    as one float. On an Ethos-U, inputs and outputs have to lie in the scratch region, so Vela's `--separate-io-regions`
    is refused.

    The fix `float-boundary` moves such views out of the delegate. If the .pte came from another tool, build it again.
    """

    name = "delegate-boundary"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        program = evidence[ProgramFacts]
        if not program.delegates:
            raise Skip("the program has no delegate")
        for method in program.methods:
            for call in method.instructions:
                for message, why in _faults(call, method.delegates[call.delegate]) if call.delegate is not None else ():
                    yield Finding(
                        message=f"delegate {call.delegate}: {message}",
                        why=why,
                        hint=_hint(method.delegates[call.delegate or 0], evidence),
                        origin=next(reversed(evidence.placement(call).origins), None),
                        method=method.name,
                    )
        if unknown := [x.backend for x in program.delegates if x.inputs is None and not x.unreadable]:
            raise Skip(f"qpipe cannot read {unknown[0]} blobs")


def _hint(delegate: Delegate, evidence: Evidence) -> str:
    regions = {slot.region for slot in (*(delegate.inputs or ()), *(delegate.outputs or ()))}
    if regions - {None, _SCRATCH_REGION}:
        return "build it without Vela's --separate-io-regions, which is for the NPU's Linux driver"
    return evidence.fix_hint("float-boundary") or "keep the operators at that boundary on the CPU, and build again"


def _faults(call: Instruction, delegate: Delegate) -> Iterator[tuple[str, str]]:
    if delegate.unreadable:
        yield f"its blob is damaged ({delegate.unreadable})", "the backend cannot load it"
    if delegate.inputs is None or delegate.outputs is None:
        return
    given, expected = len(call.reads) + len(call.writes), len(delegate.inputs) + len(delegate.outputs)
    if given != expected:
        yield (
            f"it gets {given} arguments, and its blob has {expected}",
            "arguments bind by position, so it takes the wrong ones",
        )
        return
    for side, tensors, slots in (("input", call.reads, delegate.inputs), ("output", call.writes, delegate.outputs)):
        for index, (tensor, slot) in enumerate(zip(tensors, slots, strict=True)):
            for problem, why in _mismatches(tensor, slot, delegate):
                yield f"{side} {index} {problem}", why


def _mismatches(tensor: Tensor, slot: Slot, delegate: Delegate) -> Iterator[tuple[str, str]]:
    if (element_bytes(tensor.dtype), tensor.is_float) != (slot.element_bytes, slot.is_float):
        actual = f"{'float' if slot.is_float else 'int'}{8 * slot.element_bytes}"
        yield (
            f"is declared {tensor.dtype}, and the blob has {actual}",
            "the bytes are passed on as they are, and misread",
        )
    elif tensor.elements != math.prod(slot.shape):
        yield f"is declared {tensor}, and the blob has shape {slot.shape}", "the copy overruns or falls short"
    if slot.offset is None:
        return
    if slot.region != _SCRATCH_REGION:
        yield (
            f"is in memory region {slot.region}",
            "on a Cortex-M the runtime gives the NPU no such region, and copies it to the scratch regardless",
        )
    elif not 0 <= slot.offset <= delegate.scratch_bytes - math.prod(slot.shape) * slot.element_bytes:
        yield (
            f"at offset {slot.offset} leaves the scratch memory of {delegate.scratch_bytes} bytes",
            "the copy overruns it",
        )
