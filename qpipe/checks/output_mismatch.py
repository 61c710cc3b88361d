"""Does a file from elsewhere give the outputs that its owner expects?"""

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.numerics import ExpectationFacts


class OutputMismatch(Check):
    """For `qpipe check --data`: the program's outputs match the expected ones.

    Some faults, such as a deleted ReLU or a bad calibration, leave a well-formed file, and only running it shows them.
    The .npz holds `input_0`, `input_1`, ... and `expected_0`, ..., each one sample or a stack of them.

    Build the model with `qpipe build`, whose checks can name the cause.
    """

    name = "output-mismatch"

    min_db: float = 20
    """The least SQNR of each output."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not (result := evidence.get(ExpectationFacts)):
            raise Skip("it needs expected outputs, from `qpipe check --data`")
        if result.cannot_run:
            raise Skip(result.cannot_run)
        hint = "build the model with `qpipe build`, whose checks can name the cause"
        if result.failure:
            yield Finding(message=f"the program does not run: {result.failure}", hint=hint)
        for output in result.outputs:
            if output.sqnr_db < self.min_db:
                why = f"run by {' and '.join(result.engines)}"
                yield Finding(
                    message=f"{output.name} is only {output.sqnr_db:.1f} dB from the expected one", why=why, hint=hint
                )
