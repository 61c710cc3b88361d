from collections.abc import Iterator

from pydantic import Field

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts import FORWARD
from qpipe.facts.model import ExportFacts, QuantizeFacts
from qpipe.facts.numerics import BaselineFacts, Overrun, RunFacts
from qpipe.facts.program import ProgramFacts


class State(Check):
    """State starts at its initial values, and carries over from one call to the next.

    State is any buffer that the model writes. Quantizing can fold the read of such a buffer into a constant, so that
    every call sees the first value. And ExecuTorch does not store the buffer's initial value: on the device it starts
    as whatever was in RAM.

    The fixes `state-read` and `initial-state` repair these. Or pass the state as an input and an output, and tie them
    with `feeds`. The check warns of an output that looks like such state and is not tied.

    If a method such as `reset` makes the model repeat its first outputs, the program has to repeat its own exactly.

    Quantized state cannot leave the range that calibration saw. So the check runs the float model for longer, first
    with the methods in turn and then with one at a time. It warns if the state goes well beyond that range, as a
    running sum or a slow filter does. The same goes for a real number that is computed from a counter.
    """

    name = "state"

    max_calls: int | None = Field(None, gt=0)
    """Firmware makes at most this many calls between two resets, so state need not fit its range for longer."""
    in_turns: bool = False
    """Set this if firmware calls the methods in turn, as calibration does, and none several times in a row."""
    allow_untied: bool = False
    """Set this if an output only looks like state, and firmware never copies it back to an input."""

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
        if not evidence.is_audit and evidence.spec.quantization:
            yield from () if self.allow_untied else _untied(evidence)
            baseline = None if evidence[ExportFacts].quantized else evidence.get(BaselineFacts)
            for overrun in baseline.overruns if baseline else ():
                is_cut_short = self.max_calls is not None and self.max_calls <= overrun.calibrated_calls
                if not (is_cut_short or (overrun.method and self.in_turns)):
                    yield _overrun(overrun)
        program = evidence[ProgramFacts]
        for method in program.methods:
            written = {tensor.base for call in method.instructions for tensor in call.writes}
            own = [name for name in wanted if method.name in evidence[ExportFacts].writers.get(name, [method.name])]
            if (carried := sum(tensor.id in written for tensor in method.state)) < len(own):
                yield Finding(
                    message=f"the model carries {len(own)} buffers between calls, and the program {carried}",
                    why="the others never change on the device",
                    hint=evidence.fix_hint() or explicit,
                    method=method.name,
                )
            for tensor in (tensor for tensor in method.state if not tensor.has_data):
                reader = next(call for call in method.instructions if tensor.id in (x.base for x in call.reads))
                yield Finding(
                    message=f"a mutable buffer of {tensor} has no initial value",
                    why="the first call reads whatever was in RAM",
                    hint=evidence.fix_hint("initial-state") or "export it with InitializedMutableBufferPass",
                    origin=evidence.origin(reader),
                    method=method.name,
                )
        for name in run.unrepeated if (run := evidence.get(RunFacts)) else ():
            yield Finding(
                message=f"after {name} the model gives its first outputs again, and the program does not",
                why="some of the state outlasts the call",
                hint=evidence.fix_hint() or "load the program anew to reset it, as the C interface's own reset does",
            )
        if not wanted and not any(method.state for method in program.methods):
            raise Skip("the program has no mutable buffer")


def _overrun(found: Overrun) -> Finding:
    calls, (low, high), most = f"{found.calls:,} calls", found.range, found.calibrated_calls
    hint = "calibrate on sequences as long as the device's; "
    hint += f"if firmware resets it within {most:,} calls, set checks: {{state: {{max_calls: {most}}}}}"
    if found.method:
        calls += " in a row"
        hint = "bound the state, or have the method take all its frames in one call; "
        hint += "if firmware calls the methods in turns, set checks: {state: {in_turns: true}}"
    state = f'the state "{found.state}"'
    subject = f"{found.through}, which is computed from {state}," if found.through else state
    return Finding(
        severity="warning",
        message=f"{subject} reaches {found.reached:.3g} within {calls}",
        why=f"it is calibrated for {low:.3g} to {high:.3g}, and on the device it sticks at the end of that range",
        hint=hint,
        method=found.method,
    )


def _untied(evidence: Evidence) -> Iterator[Finding]:
    model = evidence[ExportFacts]
    names = {port.label: port.name for port in model.inputs}
    for output in (port for port in model.outputs if port.label in model.untied):
        fed = names[model.untied[output.label]]
        tie = f"interface: {{outputs: {{{output.name}: {{feeds: {fed}}}}}}}"
        tie += "" if output.method == FORWARD else " to the method"
        yield Finding(
            severity="warning",
            message=f'output "{output.name}" looks like the next value of input "{fed}", and is not tied to it',
            why="the two are calibrated apart, so firmware that copies the codes of one to the other corrupts them",
            hint=f"if firmware does that, add {tie}; if not, set checks: {{state: {{allow_untied: true}}}}",
            method=output.method,
        )
