"""Describes the Cortex-M targets, which use CMSIS-NN's kernels."""

from typing import TYPE_CHECKING

from qpipe.targets.base import Capabilities, KernelLibrary, Target
from qpipe.targets.cores import CORES
from qpipe.targets.family import Family

if TYPE_CHECKING:
    from qpipe.spec.target_section import TargetSpec


CMSIS_NN = KernelLibrary(
    "cortex_m",
    "cortex_m_kernels",
    "EXECUTORCH_BUILD_CORTEX_M",
    "backends/cortex_m/ops/operators.yaml",
    "qpipe.worker.backends.cortex_m.kernels:Cmsis",
    takes_codes=True,
)

LONGEST_SOFTMAX = 511
_BACKEND = "qpipe.worker.backends.cortex_m:CortexM"
_CAPABILITIES = Capabilities(
    lacks=("adaptive_avg_pool2d", "hardsigmoid", "masked_fill", "max_pool1d", "mean"),
    takes_numbers=False,
    has_dot_products=True,
    transposes_cheaply=True,
    pads_transposed_outputs=False,
    chooses_on_cpu=True,
    longest_softmax=LONGEST_SOFTMAX,
)


class CortexMFamily(Family):
    name = "cortex-m"
    features = ("integer-kernels", "integer-only", "microcontroller")
    targets = tuple(
        Target(core, "cortex-m", _BACKEND, io=("float", "int8"), options=("isa",), delegates=False, hardware=core)
        for core in CORES
    )
    kernels = (CMSIS_NN,)
    converted_io = ("uint8",)

    def capabilities(self, target: Target) -> Capabilities:
        return _CAPABILITIES

    def core(self, section: "TargetSpec") -> str | None:
        return section.kind.chip if section.kind.chip in CORES else None

    def lowers_for(self, section: "TargetSpec") -> str | None:
        return section.instruction_set

    def validate(self, section: "TargetSpec") -> None:
        if section.kind.hardware or (section.kind.backend == _BACKEND and not section.isa):
            self.require_hardware(section.kind)


FAMILY = CortexMFamily()
