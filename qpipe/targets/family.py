"""Defines what the targets of one family have in common."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar

from qpipe.errors import ToolError, listing
from qpipe.targets.base import (
    Capabilities,
    CompilerSettings,
    DelegateKind,
    Feature,
    KernelLibrary,
    NpuSetting,
    Target,
)

if TYPE_CHECKING:
    from qpipe.spec.sections import Spec
    from qpipe.spec.target_section import TargetSpec


class Family:
    """Describes a family of targets. The base class itself stands for a plugin's family, of which nothing is known."""

    name: ClassVar[str] = ""
    runtime: ClassVar[str] = "executorch"
    """This value of `target.runtime` runs its programs."""
    targets: ClassVar[tuple[Target, ...]] = ()
    features: ClassVar[tuple[Feature, ...]] = ()
    delegate: ClassVar[DelegateKind | None] = None
    kernels: ClassVar[tuple[KernelLibrary, ...]] = ()
    tools: ClassVar[tuple[str, ...]] = ()
    """These packages decide its bytes, besides those of every build."""
    converted_io: ClassVar[tuple[str, ...]] = ()
    """`interface` may give a port these types at the cost of a conversion, besides a target's `io`."""
    needs_shim: ClassVar[bool] = True
    """Its programs may hold something that the runtime in ExecuTorch's wheel lacks."""

    def find(self, name: str) -> Target | None:
        return next((target for target in self.targets if target.name == name), None)

    def adopt(self, target: Target) -> Target | None:
        """Gives another family's target as it is under this family's runtime, if that can run there."""
        return None

    def capabilities(self, target: Target) -> Capabilities:
        return Capabilities()

    def traits(self, target: Target) -> tuple[str, ...]:
        """Gives further words by which a fix can name the target."""
        return ()

    def compiler_settings(self, section: "TargetSpec") -> CompilerSettings | None:
        return None

    def strategies(self, section: "TargetSpec") -> list[dict[str, Any]]:
        """Lists the changes to its compiler's settings that a goal tries first."""
        return []

    def memory_limits(self, section: "TargetSpec", seen: Collection[int]) -> list[dict[str, Any]]:
        """Lists the changes that a goal tries last, given the sizes of scratch that it has seen."""
        return []

    def core(self, section: "TargetSpec") -> str | None:
        """Names the Cortex-M that runs whatever is not delegated."""
        return None

    def npu_setting(self, section: "TargetSpec") -> NpuSetting | None:
        return None

    def keeps_program_in_ram(self, section: "TargetSpec") -> bool:
        """Tells whether its delegate cannot read a program from flash."""
        return False

    def lowers_for(self, section: "TargetSpec") -> str | None:
        """Names the instruction set, if the program depends on it."""
        return None

    def tosa(self, spec: "Spec") -> str | None:
        """Gives the TOSA specification, with the extensions that the schemes need, as ExecuTorch spells it."""
        return None

    def validate(self, section: "TargetSpec") -> None:
        """Refuses settings that cannot work."""

    def require_hardware(self, target: Target) -> None:
        if not self.find(target.chip):
            choices = listing((x.name for x in self.targets), 20)
            hint = f"the plugin has to give its Target `hardware=`, one of: {choices}"
            raise ToolError(f"{target.name} does not say which {self.name} target it is", hint=hint)
