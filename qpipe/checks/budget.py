"""Does the program fit the device?"""

from collections.abc import Iterator

from pydantic import NonNegativeInt

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import ProgramFacts
from qpipe.spec.fields import Size


class Budget(Check):
    """The program fits its budgets for flash, RAM and NPU cycles.

    RAM is the planned arenas, plus the largest NPU scratch and fast scratch of any partition. It leaves out the
    runtime's own bookkeeping and the stack. Cycles are Vela's estimate, summed over the partitions, and leave out
    whatever runs on the CPU.

    `qpipe sweep` finds the settings that fit.
    """

    name = "budget"

    pte: Size | None = None
    """The size of the .pte."""
    ram: Size | None = None
    """Arenas, NPU scratch and fast scratch together."""
    npu_cycles: NonNegativeInt | None = None
    """Estimated cycles for one call."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if (self.pte, self.ram, self.npu_cycles) == (None, None, None):
            raise Skip("no budget is set")
        program, npu = evidence[ProgramFacts], evidence.target.kind.npu
        parts = (
            f"{program.arena_bytes:,} of arenas, {program.scratch_bytes:,} of scratch, "
            f"{program.fast_scratch_bytes:,} of fast scratch"
        )
        smaller = "try a smaller model"
        for what, used, limit, why, hint in (
            (
                "the .pte takes {:,} bytes",
                program.bytes,
                self.pte,
                None,
                "try quantizer: {scheme: a8w4}" if npu else smaller,
            ),
            (
                "the program needs {:,} bytes of RAM",
                program.ram_bytes,
                self.ram,
                parts,
                "try quantizer: {io: int8}" + (", or target: {optimise: size}" if npu else ""),
            ),
            (
                "the NPU takes {:,} cycles",
                program.npu_cycles,
                self.npu_cycles,
                f"by {targets.estimator(x.backend for x in program.delegates)}'s estimate",
                f"{smaller}, or more MACs",
            ),
        ):
            if used is not None and limit is not None and used > limit:
                yield Finding(message=f"{what.format(used)}, and the budget is {limit:,}", why=why, hint=hint)
        if self.npu_cycles is not None and program.npu_cycles is None:
            raise Skip("there is no estimate of NPU cycles to hold to its budget")
        if self.ram is not None and npu and program.delegates and not program.estimates:
            raise Skip("a .pte does not record its fast scratch, so RAM is only a lower bound")
