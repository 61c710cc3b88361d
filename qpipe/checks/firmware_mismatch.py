from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.firmware import EmulationFacts
from qpipe.facts.program import ProgramFacts
from qpipe.host.qemu import HOW_TO_GET


class FirmwareMismatch(Check):
    """A standalone program's machine code computes what its TOSA graph does, and stays within its own memory.

    The C is compiled for the target's core, and runs on an emulator, on calibration samples and on extreme inputs. The
    result of every kernel is compared with the TOSA reference model's. Integers have to be equal bit for bit, and float
    arithmetic has to be within a thousandth of its largest result. Each input runs twice, with different noise in the
    arena. Any access outside the program's code, weights, variables, arena and stack is a fault. The host's build of
    the same C, which runs the whole evaluation set, is compared in the same way.

    Code with MVE needs QEMU. Without it, the C is compiled and run as for a Cortex-M33, and the check warns.

    An error means a fault in qpipe or in the compiler. Try another `firmware.compiler`, or `runtime: executorch`.
    """

    name = "firmware-mismatch"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not (firmware := evidence[ProgramFacts].firmware):
            raise Skip("the program is not standalone")
        if firmware.lacks_qemu:
            yield Finding(
                severity="warning",
                message=f"QEMU is not installed, so the C was compiled and run for a {firmware.cpu}, without MVE",
                why="the machine code that your compiler makes with MVE has not run, and the figures are not for it",
                hint=f"{HOW_TO_GET}, or set target.isa to dsp",
            )
        if fault := (found := evidence[EmulationFacts]).fault:
            yield Finding(
                message=f"on {fault.machine}, {fault.problem}",
                why=f"the firmware is from {firmware.compiler}, for a {firmware.cpu}",
                hint="try another firmware.compiler, or build with `runtime: executorch`",
                origin=fault.origin,
                method=fault.method,
            )
        elif not found.cases:
            raise Skip("the TOSA reference model gives no result for any of the inputs")
