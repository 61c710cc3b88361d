import math
from collections.abc import Iterator

from pydantic import NonNegativeInt

from qpipe import targets
from qpipe.checks import _memory
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts import flash as flash_sizes
from qpipe.facts.program import ProgramFacts
from qpipe.spec.fields import Duration, Size
from qpipe.spec.target_section import TargetSpec


class Budget(Check):
    """The program fits its budgets for flash, RAM and time.

    `ram` counts tensors only: the arenas (the buffers in which ExecuTorch places tensors), plus the largest NPU scratch
    and fast scratch of any partition. `total_ram` adds the runtime's allocators on a 32-bit core, and the program
    itself if the memory mode keeps it in RAM. Neither counts the stack. If you set only `ram` and the total exceeds it,
    the check warns. Cycles are Vela's estimate, summed over the NPU's partitions, and leave out whatever runs on the
    CPU.

    For a standalone program, `flash`, `total_ram`, `stack` and `instructions` are measured on its linked firmware, and
    `total_ram` includes the stack. Under ExecuTorch, `flash` is the .pte and an estimate for the runtime and kernels.
    The check warns of a budget for which the target has no figure.

    A finding about RAM names the layer that runs when the memory is fullest, and the tensors that are alive then.

    If the program does not fit, set a `goal` to search equivalent programs, or use `qpipe sweep` to try settings that
    change the model.
    """

    name = "budget"

    pte: Size | None = None
    """This limits the size of the .pte, or the flash of a standalone program."""
    flash: Size | None = None
    """This limits all the flash that the program adds to firmware, with the runtime and the kernels."""
    ram: Size | None = None
    """This limits the arenas, the NPU's scratch and its fast scratch together."""
    total_ram: Size | None = None
    """This limits all that `ram` counts, plus the runtime's allocators, and the program if it lies in RAM."""
    npu_cycles: NonNegativeInt | None = None
    """This limits the estimated NPU cycles for one call of any method."""
    stack: Size | None = None
    """This limits the deepest stack of a standalone program."""
    instructions: NonNegativeInt | None = None
    """This limits the instructions for one call of any method of a standalone program."""
    cpu_cycles: NonNegativeInt | None = None
    """This limits the estimated cycles for such a call."""
    latency: Duration | None = None
    """This limits the estimated time for one call of any method, such as `50ms`. It needs `target.clock`."""

    @property
    def is_set(self) -> bool:
        return self.severity != "off" and bool(self.model_dump(exclude={"severity"}, exclude_none=True))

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
        rest = "the stack and variables" if program.firmware else "the runtime's allocators"
        everything = f"{program.ram_bytes:,} for tensors, {program.runtime_ram_bytes:,} for {rest}"
        smaller = "try a smaller model"
        less_ram = less_in_all = _memory.advice(evidence)
        if resident:
            everything += f", {resident:,} for the program, which this memory mode keeps in RAM"
            less_in_all = "try a target.memory_mode that reads the program from flash, such as Shared_Sram"
        is_auto = bool(spec and "auto" in spec.schemes)
        narrowing = "demand less accuracy, or try a smaller model" if is_auto else "try quantizer: {scheme: auto}"
        fewer_bits = narrowing if evidence.target.kind.has_narrow_weights else smaller
        estimator = f"by {targets.estimator(x.backend for x in program.delegates)}'s estimate"
        runtime = None if program.firmware else f"{program.bytes:,} are the .pte, and the rest is an estimate"
        slowest = _in_slowest(program)
        failures = {
            "pte": ("flash", f"the {'firmware' if program.firmware else '.pte'} takes {{:,}} bytes", None, fewer_bits),
            "flash": ("flash", "the firmware takes {:,} bytes of flash", runtime, fewer_bits),
            "ram": ("ram", "the program needs {:,} bytes of RAM", tensors, less_ram),
            "total_ram": ("ram", "the program needs {:,} bytes of RAM in all", everything, less_in_all),
            "stack": (None, "the program needs {:,} bytes of stack", None, "give it a larger stack"),
            "npu_cycles": ("cycles", "the NPU takes {:,} cycles" + slowest, estimator, f"{smaller}, or more MACs"),
            "instructions": ("cycles", "a call takes {:,} instructions" + slowest, None, smaller),
            "cpu_cycles": ("cycles", "a call takes {:,} cycles" + slowest, "this is an estimate", smaller),
            "latency": ("cycles", "a call takes {:,.4g} ms" + slowest, "this is an estimate", smaller),
        }
        for name, used, limit in self._uses(program, evidence.target):
            goal, what, why, hint = failures[name]
            if used is not None and used > limit:
                can_search = goal and spec and not spec.goal
                search = f"set `goal: {goal}` to search for a program that fits, or " if can_search else ""
                budget = f"{limit:,g} ms" if name == "latency" else f"{limit:,}"
                finding = Finding(
                    message=f"{what.format(used)}, and the budget is {budget}", why=why, hint=search + hint
                )
                yield _memory.explained(finding, evidence) if goal == "ram" else finding
            elif used is None and name != "npu_cycles":
                yield Finding(
                    severity="warning",
                    message=f"this program has no figure to compare with the budget for {name}",
                    hint=_how_to_measure(name, evidence.target),
                )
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

    def lacks_ram(self, program: ProgramFacts, target: TargetSpec) -> bool:
        uses = self._uses(program, target) if self.is_set else []
        return any(name in ("ram", "total_ram") and used and used > limit for name, used, limit in uses)

    def excess(self, program: ProgramFacts, target: TargetSpec) -> float:
        """Sums the fractions by which a program exceeds each of its budgets."""
        uses = self._uses(program, target) if self.severity != "off" else []
        return sum(used / (limit or 1) - 1 for _, used, limit in uses if used and used > limit)

    def most_bytes(self, program: ProgramFacts | None, target: TargetSpec) -> float:
        """Gives the limit on a program's own size. `program` is a similar one, whose runtime takes as much flash."""
        whole = program and flash_sizes.estimate(program, target)
        of_flash = self.flash and self.flash - (whole - program.bytes if program and whole else 0)
        return min(filter(None, (self.pte, of_flash) if self.is_set else ()), default=math.inf)

    def _uses(self, program: ProgramFacts, target: TargetSpec) -> list[tuple[str, float | None, float]]:
        """Lists each budget that is set, with the program's figure and the limit."""
        figures = {
            "pte": program.bytes,
            "flash": flash_sizes.estimate(program, target),
            "ram": program.ram_bytes,
            "total_ram": program.total_ram_bytes(target),
            "stack": program.firmware.stack_bytes if program.firmware else None,
            "npu_cycles": program.npu_cycles,
            "instructions": max((x.cost.instructions for x in program.methods if x.cost), default=None),
            "cpu_cycles": program.cpu_cycles,
            "latency": program.latency_ms(target),
        }
        return [(name, used, limit) for name, used in figures.items() if (limit := getattr(self, name)) is not None]


def _how_to_measure(budget: str, target: TargetSpec) -> str:
    if target.is_standalone:
        return "remove that budget" + (", or set target.clock" if budget == "latency" and not target.clock else "")
    return "remove that budget, or build for a Cortex-M with `runtime: standalone`"


def _in_slowest(program: ProgramFacts) -> str:
    alone = (program.only(method.name) for method in program.methods)
    slowest = max(alone, key=lambda x: x.cpu_cycles or x.npu_cycles or 0).main.name
    return " in " + slowest.replace("{", "{{").replace("}", "}}") if len(program.methods) > 1 else ""
