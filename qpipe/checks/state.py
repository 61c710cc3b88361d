"""Does the program keep its state?"""

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.model import ExportFacts, QuantizeFacts
from qpipe.facts.program import ProgramFacts


class State(Check):
    """Mutable buffers start at their values, and carry over between calls.

    Quantizing can fold the read of a mutable buffer into a constant, so that every call sees the first value. And
    ExecuTorch does not store a mutable buffer's initial value: on the device it starts as whatever was in RAM.

    The fixes `state-read` and `initial-state` repair these. Or pass the state as an input and an output.
    """

    name = "state"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        wanted = [] if evidence.is_audit else evidence[ExportFacts].state
        explicit = "pass the state as an input and an output"
        if wanted and (frozen := len(wanted) - evidence[QuantizeFacts].live_buffers) > 0:
            which = "the buffer" if len(wanted) == 1 else f"{frozen} of the buffers"
            yield Finding(
                message=f"quantizing froze {which} {', '.join(wanted)}",
                why="every call sees the initial value, whatever the last call wrote",
                hint=evidence.fix_hint("state-read") or explicit,
            )
        program = evidence[ProgramFacts]
        written = {tensor.base for step in program.main.instructions for tensor in step.writes}
        if (carried := sum(tensor.id in written for tensor in program.main.state)) < len(wanted):
            yield Finding(
                message=f"the model carries {len(wanted)} buffers between calls, and the program {carried}",
                why="the others never change on the device",
                hint=evidence.fix_hint() or explicit,
            )
        for method in program.methods:
            for tensor in method.state:
                if not tensor.has_data:
                    reader = next(step for step in method.instructions if tensor.id in (x.base for x in step.reads))
                    yield Finding(
                        message=f"a mutable buffer of {tensor} has no initial value",
                        why="the first call reads whatever was in RAM",
                        hint=evidence.fix_hint("initial-state") or "export it with InitializedMutableBufferPass",
                        origin=evidence.origin(reader),
                    )
        if not wanted and not any(method.state for method in program.methods):
            raise Skip("the program has no mutable buffer")
