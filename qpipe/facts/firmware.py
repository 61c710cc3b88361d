"""Holds facts about a program that is plain C, and about the firmware that was linked from it."""

from qpipe.facts import Facts, Origin


class CpuCost(Facts):
    instructions: int
    """The emulator counted these."""
    cycles: int
    """These are an estimate, from a cost for each class of instruction."""


class GeneratedCall(Facts):
    """Describes one call of a generated kernel."""

    origins: list[Origin]
    """It computes these calls of the model. The first is the main one."""
    in_float: list[Origin] = []
    """It computes these in float, though the spec does not ask for that."""
    tensor: str | None
    """After the call, its result holds this tensor of the TOSA graph. It is None if later calls write more of it."""
    overwrites: bool = False
    """Its result may take the place of an operand."""
    is_exact: bool = True
    """It has no float arithmetic but conversions, so it gives the same bits everywhere."""
    has_ties: bool = False
    """It compares or rounds floats that it has computed, so their last bit can change a result by much."""
    macs: int = 0
    weight_bytes: int = 0
    """It is the first to use so many bytes of constants."""
    cost: CpuCost | None = None


class Firmware(Facts):
    """Describes the program as it was linked and run."""

    symbol: str
    """The names of its functions begin with this."""
    files: list[str]
    needs_libm: bool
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
