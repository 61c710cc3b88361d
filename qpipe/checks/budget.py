from collections.abc import Iterator

from pydantic import NonNegativeInt

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import ProgramFacts
from qpipe.spec.fields import Size
from qpipe.spec.target_section import TargetSpec


class Budget(Check):
    """The program fits its budgets for flash, RAM and NPU cycles.

    `ram` counts tensors only: the arenas (the buffers in which ExecuTorch places tensors), plus the largest NPU scratch
    and fast scratch of any partition. `total_ram` adds the runtime's allocators on a 32-bit core, and the program
    itself if the memory mode keeps it in RAM. Neither counts the stack. If you set only `ram` and the total exceeds it,
    the check warns. Cycles are Vela's estimate, summed over the NPU's partitions, and leave out whatever runs on the
    CPU.

    If the program does not fit, set a `goal` to search equivalent programs, or use `qpipe sweep` to try settings that
    change the model.
    """

    name = "budget"

    pte: Size | None = None
    """This limits the size of the .pte."""
    ram: Size | None = None
    """This limits the arenas, the NPU's scratch and its fast scratch together."""
    total_ram: Size | None = None
    """This limits all that `ram` counts, plus the runtime's allocators, and the program if it lies in RAM."""
    npu_cycles: NonNegativeInt | None = None
    """This limits the estimated NPU cycles for one call of any method."""

    @property
    def is_set(self) -> bool:
        return self.severity != "off" and (self.pte, self.ram, self.total_ram, self.npu_cycles) != (None,) * 4

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not self.is_set:
            raise Skip("no budget is set")
        program, npu = evidence[ProgramFacts], evidence.target.kind.npu
        total, resident = program.total_ram_bytes(evidence.target), program.resident_bytes(evidence.target)
        spec = None if evidence.is_audit else evidence.spec
        tensors = (
            f"{program.arena_bytes:,} of arenas, {program.scratch_bytes:,} of scratch, "
            f"{program.fast_scratch_bytes:,} of fast scratch"
        )
        tensors += ", of which the first two overlap" if program.overlay else ""
        everything = f"{program.ram_bytes:,} for tensors, {program.runtime_ram_bytes:,} for the runtime's allocators"
        smaller = "try a smaller model"
        overlay = ", or firmware: {overlay: true}" if npu and not program.overlay else ""
        less_ram = less_in_all = "try quantizer: {io: int8}" + overlay
        if resident:
            everything += f", {resident:,} for the program, which this memory mode keeps in RAM"
            less_in_all = "try a target.memory_mode that reads the program from flash, such as Shared_Sram"
        is_auto = bool(spec and "auto" in spec.schemes)
        narrowing = "demand less accuracy, or try a smaller model" if is_auto else "try quantizer: {scheme: auto}"
        fewer_bits = narrowing if evidence.target.kind.has_narrow_weights else smaller
        estimator = f"by {targets.estimator(x.backend for x in program.delegates)}'s estimate"
        failures = (
            ("flash", "the .pte takes {:,} bytes", None, fewer_bits),
            ("ram", "the program needs {:,} bytes of RAM", tensors, less_ram),
            ("ram", "the program needs {:,} bytes of RAM in all", everything, less_in_all),
            ("cycles", "the NPU takes {:,} cycles" + _in_slowest(program), estimator, f"{smaller}, or more MACs"),
        )
        for (used, limit), (goal, what, why, hint) in zip(self._uses(program, evidence.target), failures, strict=True):
            if used is not None and limit is not None and used > limit:
                search = f"set `goal: {goal}` to search for a program that fits, or " if spec and not spec.goal else ""
                yield Finding(message=f"{what.format(used)}, and the budget is {limit:,}", why=why, hint=search + hint)
        if self.ram is not None and self.total_ram is None and program.ram_bytes <= self.ram < total:
            yield Finding(
                severity="warning",
                message=f"the tensors fit the budget of {self.ram:,} bytes of RAM, but the total is {total:,}",
                why=everything,
                hint="set checks.budget.total_ram to what the board can spare",
            )
        if self.npu_cycles is not None and program.npu_cycles is None:
            raise Skip("there is no estimate of NPU cycles to compare with the budget")
        if (self.ram, self.total_ram) != (None, None) and npu and program.delegates and not program.estimates:
            raise Skip("a .pte does not record its fast scratch, so RAM is only a lower bound")
        if self.total_ram is not None and program.heap_user:
            raise Skip(f"{program.heap_user} takes from the heap too, so the total RAM is only a lower bound")

    def excess(self, program: ProgramFacts, target: TargetSpec) -> float:
        """Sums the fractions by which a program exceeds each of its budgets."""
        uses = self._uses(program, target) if self.severity != "off" else []
        return sum(used / max(limit, 1) - 1 for used, limit in uses if used and limit is not None and used > limit)

    def _uses(self, program: ProgramFacts, target: TargetSpec) -> list[tuple[int | None, int | None]]:
        figures = program.bytes, program.ram_bytes, program.total_ram_bytes(target), program.npu_cycles
        return list(zip(figures, (self.pte, self.ram, self.total_ram, self.npu_cycles), strict=True))


def _in_slowest(program: ProgramFacts) -> str:
    slowest = max((method.name for method in program.methods), key=lambda name: program.only(name).npu_cycles or 0)
    return " in " + slowest.replace("{", "{{").replace("}", "}}") if len(program.methods) > 1 else ""
