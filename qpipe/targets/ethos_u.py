"""Ethos-U55, U65 and U85."""

import functools
from typing import TYPE_CHECKING

from qpipe.targets.base import ALL_IO, ALL_SCHEMES, Capabilities, DelegateKind, Npu, NpuSetting, Target
from qpipe.targets.family import Family
from qpipe.targets.vela_config import VelaConfig

if TYPE_CHECKING:
    from qpipe.spec.sections import Spec
    from qpipe.spec.target_section import TargetSpec

NPUS = {
    "u55": Npu((32, 64, 128, 256), "+u55", 0, "cortex-m55", "Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": Npu((256, 512), "+u55", 1, "cortex-m55", "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": Npu((128, 256, 512, 1024, 2048), "+cf", 2, "cortex-m85", "Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
"""The defaults are ExecuTorch's own."""

_BACKEND = "qpipe.worker.backends.ethos_u:EthosU"
_OPTIONS = ("cpu", "isa", "system_config", "memory_mode", "optimise", "vela_config", "vela_flags")
_DONE_BADLY = ("celu", "selu", "log_softmax", "max_pool1d")
"""Arm's passes mix the first two up, take the logarithm of an 8-bit probability, and leave the pool in float."""
_U85 = Capabilities(lacks=_DONE_BADLY, folds_constants=True)
_U55 = Capabilities(
    lacks=(
        *_DONE_BADLY,
        *("conv3d", "embedding", "flip", "index", "index_select", "upsample_bilinear2d"),
        *("floor_divide", "logit", "masked_fill", "sign", "where"),  # these select
    ),
    folds_constants=True,
    takes_batches=False,
    transposed_strides=(1, 2),
    resize_factors=(2, 4, 8),
    chooses_on_cpu=True,
)


def _target(name: str) -> Target:
    return Target(name, "ethos-u", _BACKEND, ALL_SCHEMES, ALL_IO, _OPTIONS, runs_float=False, hardware=name)


class EthosU(Family):
    name = "ethos-u"
    features = ("integer-kernels", "integer-only", "microcontroller", "tosa-delegate")
    targets = tuple(_target(f"ethos-{model}-{macs}") for model, npu in NPUS.items() for macs in npu.macs)
    delegate = DelegateKind(
        "EthosUBackend",
        "qpipe.worker.backends.ethos_u.delegate:Streams",
        "executorch_delegate_ethos_u",
        place="npu",
        estimator="Vela",
        is_compiled=True,
        has_streams=True,
        copies_io=True,
        handle_bytes=64,
        uses_heap=False,
        option="EXECUTORCH_BUILD_ARM_BAREMETAL",
    )

    def capabilities(self, target: Target) -> Capabilities:
        return _U85 if _model(target) == "u85" else _U55

    def traits(self, target: Target) -> tuple[str, ...]:
        return ("u85",) if _model(target) == "u85" else ("u55",)

    def npu(self, target: Target) -> Npu:
        self.require_hardware(target)
        return NPUS[_model(target)]

    def core(self, section: "TargetSpec") -> str:
        return section.cpu or self.npu(section.kind).cpu

    def npu_setting(self, section: "TargetSpec") -> NpuSetting:
        target, (system, mode) = section.kind, vela_system(section)
        return NpuSetting(
            name=target.chip,
            model=_model(target),
            product=self.npu(target).product,
            macs=int(target.chip.rpartition("-")[2]),
            system_config=system,
            memory_mode=mode,
            has_dedicated_sram=VelaConfig.read(section.vela_config).memory_of("arena", system, mode) != "sram",
        )

    def keeps_program_in_ram(self, section: "TargetSpec") -> bool:
        return VelaConfig.read(section.vela_config).memory_of("const", *vela_system(section)) == "sram"

    def tosa(self, spec: "Spec") -> str:
        return f"TOSA-1.0+INT+int16+int4{self.npu(spec.target.kind).tosa}"

    def validate(self, section: "TargetSpec") -> None:
        vela_system(section)


def _model(target: Target) -> str:
    return target.chip.split("-")[1]


def vela_system(section: "TargetSpec") -> tuple[str, str]:
    """The system configuration and memory mode, as Vela's configuration spells them."""
    npu, config = EthosU().npu(section.kind), VelaConfig.read(section.vela_config)
    wanted = section.system_config or npu.system_config, section.memory_mode or npu.memory_mode
    return _as_spelled(config, _model(section.kind), *wanted)


@functools.lru_cache
def _as_spelled(config: VelaConfig, model: str, system: str, mode: str) -> tuple[str, str]:
    system = config.system_config(system, model)
    return system, config.memory_mode(mode, model, system)


def accelerator(product: int, macs: int | None) -> str:
    """The target that a command stream says that it was compiled for."""
    model = next((name for name, npu in NPUS.items() if npu.product == product), "unknown")
    return f"ethos-{model}-{macs}"
