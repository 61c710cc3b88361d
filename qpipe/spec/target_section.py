"""Models the spec's `target:` section."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from qpipe import targets
from qpipe.errors import Invalid, suggest
from qpipe.spec.fields import ExistingFile, Frequency, Listed, Lower, Section
from qpipe.targets import releases
from qpipe.targets.cores import CORES
from qpipe.targets.family import Family

Isa = Literal["scalar", "dsp", "mve"]
Optimise = Literal["performance", "size", "flash"]
Runtime = Literal[
    "executorch", "executorch-1.2", "executorch-1.3", "executorch-1.4", "executorch-1.5", "executorch-1.6", "standalone"
]
Name = Annotated[
    str, Lower, BeforeValidator(lambda name: "cortex-m0plus" if str(name).lower() == "cortex-m0+" else name)
]


class TargetSpec(Section):
    """Names the hardware to build for, which decides every setting that is coupled to it."""

    name: Name
    """`qpipe targets` lists the names."""
    runtime: Annotated[Runtime, BeforeValidator(releases.known_runtime)] = "executorch"
    """The build gives a .pte for ExecuTorch's runtime or, on a Cortex-M, plain C that needs no runtime. With a
    release, such as `executorch-1.4`, the .pte uses only what that release has, or the build fails."""
    clock: Frequency | None = None
    """The core or the NPU runs at this frequency, such as `80MHz`. It turns cycles into `latency_ms`."""
    cpu: Name | None = None
    """On Ethos-U, this core sits beside the NPU. It defaults to cortex-m55, or to cortex-m85 beside a U85."""
    isa: Annotated[Isa, Lower] | None = None
    """The firmware is compiled for this instruction set. It defaults to the best that the core has."""
    system_config: str | None = None
    """On Ethos-U, this names a System_Config section of Vela's configuration."""
    memory_mode: str | None = None
    """On Ethos-U, this names a Memory_Mode section of Vela's configuration."""
    optimise: Annotated[Optimise, Lower] = "performance"
    """On Ethos-U and in a standalone program, `performance` spends RAM to save cycles, and `size` does not. A
    standalone program also has `flash`, which takes the smallest kernels, however slow."""
    vela_config: ExistingFile | None = None
    """On Ethos-U, Vela reads this file of yours instead of the default vela.ini."""
    vela_flags: Annotated[list[str], Listed] = []
    """On Ethos-U, Vela gets these further flags, such as `--arena-cache-size=65536`."""
    tosa: Annotated[str, Lower] | None = None
    """On VGF, the graph follows this TOSA specification. It defaults to tosa-1.0+int, or to tosa-1.0+fp for a float
    build."""

    @property
    def kind(self) -> targets.Target:
        if not (found := targets.find(self.name)):
            raise Invalid(f'unknown target "{self.name}"', suggest(self.name, targets.targets()), ("name",))
        if not (adopted := targets.under("standalone" if self.is_standalone else "executorch", found)):
            hint = "choose a Cortex-M, or remove the runtime"
            raise Invalid(f"{self.name} has no {self.runtime} runtime", hint, ("runtime",))
        return adopted

    @property
    def is_standalone(self) -> bool:
        """Tells whether the program is plain C, and not a .pte."""
        return self.runtime == "standalone"

    @property
    def release(self) -> releases.Release | None:
        """Gives the release of ExecuTorch that the firmware has, if the spec names one."""
        return releases.BY_RUNTIME.get(self.runtime)

    @property
    def family(self) -> Family:
        return targets.family_of(self.kind)

    @property
    def core(self) -> str | None:
        return self.family.core(self)

    @property
    def instruction_set(self) -> str | None:
        return self.isa or (CORES[self.core][-1] if self.core else None)

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        for option in sorted(self.model_fields_set - {"name", "runtime", "clock", *self.kind.options}):
            options = ", ".join(self.kind.options) or "no options"
            hint = f"remove it, or set it to null if it is inherited; {self.name} takes {options}"
            raise Invalid(f"{option} does not apply to {self.name}", hint, (option,))
        if self.cpu and self.cpu not in CORES:
            raise Invalid(f'unknown core "{self.cpu}"', suggest(self.cpu, CORES), ("cpu",))
        if self.isa and self.core and self.isa not in CORES[self.core]:
            hint = f"choose from: {', '.join(CORES[self.core])}"
            raise Invalid(f"{self.core} has no {self.isa.upper()} instructions", hint, ("isa",))
        self.family.validate(self)
        return self
