"""Holds facts about a program that is plain C, and about the firmware that was linked from it."""

from qpipe.facts import Facts, Origin


class CpuCost(Facts):
    instructions: int
    """The emulator counted these."""
    cycles: int
    """These are an estimate, from a cost for each class of instruction."""


class CallPart(Facts):
    """Describes what one kernel does in a call."""

    origins: list[Origin]
    """It computes these calls of the model. The first is the main one."""
    macs: int
    weight_bytes: int
    """It is the first to use so many bytes of constants."""
    share: float
    """It takes this share of the call's time, by estimate."""


class GeneratedCall(Facts):
    """Describes one call of a generated kernel, or of several that take turns row by row."""

    parts: list[CallPart]
    in_float: list[Origin] = []
    """It computes these in float, though the spec does not ask for that."""
    on_cpu: list[Origin] = []
    """It computes these, which an NPU's target should not leave to the CPU unless the spec asks for that."""
    tensor: str | None
    """After the call, its result holds this tensor of the TOSA graph. It is None if later calls write more of it."""
    leads: list[int | None]
    """Its result may overlap each operand that dies here, if it starts at least so many bytes before it."""
    is_exact: bool = True
    """It has no float arithmetic but conversions, so it gives the same bits everywhere."""
    has_ties: bool = False
    """It compares or rounds floats that it has computed, so their last bit can change a result by much."""
    cost: CpuCost | None = None

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for part in self.parts for origin in part.origins))

    @property
    def macs(self) -> int:
        return sum(part.macs for part in self.parts)


class Firmware(Facts):
    """Describes the program as it was linked and run."""

    symbol: str
    """The names of its functions begin with this."""
    files: list[str]
    needs_libm: bool
    needs_driver: bool = False
    """It calls Arm's driver for an Ethos-U."""
    weights_file: str | None = None
    """This one of `files` has the weights, if they are not part of the C."""
    static_bytes: int = 0
    """This is all of its RAM but the stack."""
    stack_bytes: int = 0
    compiler: str = ""
    emulator: str = ""
    cpu: str = ""
    """It was compiled for this core."""
    lacks_qemu: bool = False
    """That core stands in for one with MVE, which nothing here can run."""


class CallFault(Facts):
    """Describes a call whose result is not the graph's."""

    machine: str
    problem: str
    method: str
    origin: Origin | None = None


class EmulationFacts(Facts):
    """Holds the result of comparing a firmware, call by call, with the TOSA reference model."""

    cases: int
    """The reference model gave a result for so many calls of methods."""
    fault: CallFault | None = None
