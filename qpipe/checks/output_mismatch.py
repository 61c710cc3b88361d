from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.numerics import ExpectationFacts


class OutputMismatch(Check):
    """The program's outputs match the expected ones that you give to `qpipe check --data`.

    Some faults, such as a deleted ReLU or a bad calibration, leave a well-formed file, and only running it shows them.
    The .npz holds `input_0`, `input_1`, ... and `expected_0`, ..., each one sample or a stack of them.

    Build the model with `qpipe build`, whose checks can name the cause.
    """

    name = "output-mismatch"

    min_db: float = 20
    """Each output has to reach this signal-to-noise ratio. Its mean is removed first, unless it lies within 0 to 1."""
    min_column_db: float = 10
    """Each column of an output has to reach this signal-to-noise ratio, with its own mean removed."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not (result := evidence.get(ExpectationFacts)):
            raise Skip("it needs expected outputs, from `qpipe check --data`")
        if result.cannot_run:
            raise Skip(result.cannot_run)
        hint = "build the model with `qpipe build`, whose checks can name the cause"
        if result.failure:
            yield Finding(message=f"the program does not run: {result.failure}", hint=hint)
        why = f"run by {' and '.join(result.engines)}"
        for output in result.outputs:
            if output.judged_db < self.min_db:
                message = f"{output.name} is only {output.judged_db:.1f} dB from the expected one"
                yield Finding(message=message, why=why, hint=hint)
            elif (column := output.column) and column.sqnr_db < min(self.min_db, self.min_column_db):
                subject = f"the column {column.where} of {output.name}"
                message = f"{subject} is only {column.sqnr_db:.1f} dB from the expected"
                yield Finding(message=message, why=why, hint=hint)
