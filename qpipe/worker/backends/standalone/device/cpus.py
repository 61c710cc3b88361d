"""Says how each core is compiled for, and which emulator runs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    name: str
    fpu: str | None
    """A core that may have a floating-point unit is taken to have one, of single precision."""
    library: str
    """It runs the compiler's support library as built for this core, in zig's spelling. Each takes seconds to build."""
    unicorn: str | None
    """This model of Unicorn's runs its code. Without one, QEMU does."""

    @property
    def flags(self) -> list[str]:
        fpu = [] if self.fpu in (None, "auto") else [f"-mfpu={self.fpu}"]
        return [f"-mcpu={self.name}", "-mthumb", f"-mfloat-abi={'hard' if self.fpu else 'soft'}", *fpu]

    @property
    def abi(self) -> str:
        return "eabihf" if self.fpu else "eabi"


_WITH_FPU = "cortex_m4+vfp4d16sp"
CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("cortex-m0", None, "cortex_m0", "M0"),
        Cpu("cortex-m0plus", None, "cortex_m0", "M0"),
        Cpu("cortex-m23", None, "cortex_m0", "M33"),
        Cpu("cortex-m3", None, "cortex_m3", "M3"),
        Cpu("cortex-m4", "fpv4-sp-d16", _WITH_FPU, "M4"),
        Cpu("cortex-m7", "fpv5-sp-d16", _WITH_FPU, "M7"),
        Cpu("cortex-m33", "fpv5-sp-d16", _WITH_FPU, "M33"),
        Cpu("cortex-m33+nodsp", "fpv5-sp-d16", "cortex_m33+vfp4d16sp-dsp", "M33"),
        Cpu("cortex-m35p", "fpv5-sp-d16", _WITH_FPU, "M33"),
        Cpu("cortex-m55", "auto", _WITH_FPU, None),
        Cpu("cortex-m85", "auto", _WITH_FPU, None),
    )
}


def choose(core: str, isa: str, *, has_qemu: bool) -> Cpu:
    """Without MVE, or without QEMU to run it, the M33 stands in for the larger cores of its architecture."""
    if isa == "scalar" and core in ("cortex-m33", "cortex-m35p", "cortex-m55", "cortex-m85"):
        return CPUS["cortex-m33+nodsp"]
    return CPUS[core if CPUS[core].unicorn or (isa == "mve" and has_qemu) else "cortex-m33"]
