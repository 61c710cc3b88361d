"""Describes the Ethos-U55, U65 and U85, and checks the settings that Vela would refuse late or get wrong."""

import configparser
import functools
import importlib.util
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qpipe.errors import Invalid, Key, ToolError, suggest
from qpipe.targets.base import ALL_IO, ALL_SCHEMES, Capabilities, CompilerSettings, DelegateKind, NpuSetting, Target
from qpipe.targets.family import Family
from qpipe.text import decode

if TYPE_CHECKING:
    from qpipe.spec.sections import Spec
    from qpipe.spec.target_section import TargetSpec


@dataclass(frozen=True)
class Npu:
    macs: tuple[int, ...]
    tosa: str
    product: int
    """A command stream names the NPU by this number."""
    cpu: str
    system_config: str
    memory_mode: str


NPUS = {
    "u55": Npu((32, 64, 128, 256), "+u55", 0, "cortex-m55", "Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": Npu((256, 512), "+u55", 1, "cortex-m55", "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": Npu((128, 256, 512, 1024, 2048), "+cf", 2, "cortex-m85", "Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
"""The defaults are ExecuTorch's own."""

_BACKEND = "qpipe.worker.backends.ethos_u:EthosU"
_OPTIONS = ("cpu", "isa", "system_config", "memory_mode", "optimise", "vela_config", "vela_flags")
_OWN_FLAGS = {
    "--accelerator-config": "name",
    "--system-config": "system_config",
    "--memory-mode": "memory_mode",
    "--optimise": "optimise",
    "--config": "vela_config",
    "--output-dir": None,
    "--output-format": None,
}
_NOT_FOR_THE_RUNTIME = {
    "--cop-format": "ExecuTorch's runtime loads command streams only in the format COP1",
    "--separate-io-regions": "it is for the NPU's Linux driver, and ExecuTorch's runtime has no such regions",
}
_CACHE_SIZE = "--arena-cache-size"
_CACHE_SHARES = (0, 0.2, 0.5, 0.8)
"""Sizes are tried at these shares of the way from the least scratch to the most, since Vela is not monotonic."""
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


class EthosUFamily(Family):
    name = "ethos-u"
    features = ("integer-kernels", "integer-only", "microcontroller", "tosa-delegate")
    targets = tuple(_target(f"ethos-{model}-{macs}") for model, npu in NPUS.items() for macs in npu.macs)
    delegate = DelegateKind(
        "EthosUBackend",
        "qpipe.worker.backends.ethos_u.delegate:CommandStreams",
        "executorch_delegate_ethos_u",
        place="npu",
        estimator="Vela",
        is_compiled=True,
        has_streams=True,
        copies_io=True,
        handle_bytes=64,
        uses_heap=False,
        option="EXECUTORCH_BUILD_ARM_BAREMETAL",
        flash_bytes=2528,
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
        for index, flag in enumerate(section.vela_flags):
            _check_flag(flag, ("vela_flags", index))
        if section.optimise == "flash":
            raise Invalid("Vela cannot optimise for flash", "choose from: performance, size", ("optimise",))
        vela_system(section)

    def compiler_settings(self, section: "TargetSpec") -> CompilerSettings:
        system, mode = vela_system(section)
        return CompilerSettings(
            options={"target": section.kind.chip, "system_config": system, "memory_mode": mode},
            flags=[*section.vela_flags, *(["--optimise=Size"] if section.optimise == "size" else [])],
            config=section.vela_config,
        )

    def strategies(self, section: "TargetSpec") -> list[dict[str, Any]]:
        is_given = "optimise" in section.model_fields_set
        return [] if is_given else [{"optimise": strategy, "vela_flags": ()} for strategy in (None, "size")]

    def memory_limits(self, section: "TargetSpec", seen: Collection[int]) -> list[dict[str, Any]]:
        is_given = any(_CACHE_SIZE.startswith(flag.partition("=")[0]) for flag in section.vela_flags)
        if not seen or section.optimise != "performance" or is_given:
            return []
        sizes = sorted({round(min(seen) + share * (max(seen) - min(seen))) for share in _CACHE_SHARES})
        return [{"optimise": None, "vela_flags": (f"{_CACHE_SIZE}={size}",)} for size in sizes]


def _model(target: Target) -> str:
    return target.chip.split("-")[1]


def _check_flag(flag: str, key: Key) -> None:
    if re.search(r"\s", flag) or not flag.startswith("--"):
        raise Invalid(f'"{flag}" is not one flag', "write each as --name or --name=value, with no spaces", key)
    name, _, value = flag.partition("=")
    # Vela accepts any unambiguous prefix of a flag.
    if own := next((own for own in _OWN_FLAGS if own.startswith(name)), None):
        raise Invalid(f"qpipe sets {own} itself", _OWN_FLAGS[own] and f"use target.{_OWN_FLAGS[own]}", key)
    for refused, reason in _NOT_FOR_THE_RUNTIME.items():
        if refused.startswith(name) and value != "COP1":
            raise Invalid(f"{flag} gives a program that cannot run: {reason}", "remove it", key)


class VelaConfig:
    """Reads a vela.ini: the user's, or the one that comes with Vela."""

    def __init__(self, text: str, name: str) -> None:
        self.sections = configparser.ConfigParser(interpolation=None)
        self.sections.read_string(text, name)

    @staticmethod
    def read(path: Path | None) -> "VelaConfig":
        path = path or _bundled()
        try:
            return _parsed(path.read_bytes(), path.name)
        except (OSError, configparser.Error) as error:
            raise Invalid(f"cannot read {path.name}: {error}".splitlines()[0], key=("vela_config",)) from None

    def _names(self, kind: str) -> list[str]:
        return [name.partition(".")[2] for name in self.sections if name.lower().startswith(f"{kind}.")]

    def _pick(self, kind: str, wanted: str, suitable: list[str], refusal: str) -> str:
        name = next((name for name in self._names(kind) if name.lower() == wanted.lower()), None)
        if name is None:
            raise Invalid(f'Vela\'s configuration has no {kind} "{wanted}"', suggest(wanted, suitable), (kind,))
        if name not in suitable:
            raise Invalid(f"{name} {refusal}", f"choose from: {', '.join(suitable)}", (kind,))
        return name

    def system_config(self, wanted: str, npu: str) -> str:
        """Gives the name as the file spells it. Vela would take another NPU's system and estimate wrongly."""
        names = self._names("system_config")
        suitable = [name for name in names if set(re.findall(r"u[568]5", name.lower())) <= {npu}]
        return self._pick("system_config", wanted, suitable, f"describes another NPU than the Ethos-{npu.upper()}")

    def memory_mode(self, wanted: str, npu: str, system_config: str) -> str:
        # The U55's second port is read-only, and so is flash.
        port = self._value(f"System_Config.{system_config}", "axi1_port")
        writable = npu != "u55" and "flash" not in port
        suitable = [
            name
            for name in self._names("memory_mode")
            if writable or self._value(f"Memory_Mode.{name}", "arena_mem_area") != "axi1"
        ]
        refusal = f"puts the arena on a port that is read-only in {system_config}"
        return self._pick("memory_mode", wanted, suitable, refusal)

    def memory_of(self, area: str, system_config: str, memory_mode: str) -> str:
        """Says where `const`, `arena` or `cache` lies, such as `sram`. The defaults are Vela's."""
        port = self._value(f"Memory_Mode.{memory_mode}", f"{area}_mem_area") or "axi0"
        return self._value(f"System_Config.{system_config}", f"{port}_port") or "sram"

    def _value(self, section: str, option: str) -> str:
        for _ in self.sections:  # bounds a cycle of inheritance
            if self.sections.has_option(section, option):
                return self.sections.get(section, option).lower()
            section = self.sections.get(section, "inherit", fallback="")
        return ""


@functools.lru_cache
def _parsed(data: bytes, name: str) -> VelaConfig:
    """Parses a file once, since a sweep asks at each of its points."""
    return VelaConfig(decode(data, name), name)


@functools.cache
def _bundled() -> Path:
    package = importlib.util.find_spec("ethosu")
    if not (package and package.submodule_search_locations):
        raise ToolError("Vela is not installed", hint="install executorch[ethos-u]")
    return Path(next(iter(package.submodule_search_locations)), "config_files", "Arm", "vela.ini")


def vela_system(section: "TargetSpec") -> tuple[str, str]:
    """Gives the system configuration and memory mode, as Vela's configuration spells them."""
    npu, config = FAMILY.npu(section.kind), VelaConfig.read(section.vela_config)
    wanted = section.system_config or npu.system_config, section.memory_mode or npu.memory_mode
    return _as_spelled(config, _model(section.kind), *wanted)


@functools.lru_cache
def _as_spelled(config: VelaConfig, model: str, system: str, mode: str) -> tuple[str, str]:
    system = config.system_config(system, model)
    return system, config.memory_mode(mode, model, system)


def accelerator(product: int, macs: int | None) -> str:
    """Names the target that a command stream says that it was compiled for."""
    model = next((name for name, npu in NPUS.items() if npu.product == product), "unknown")
    return f"ethos-{model}-{macs}"


FAMILY = EthosUFamily()
