"""The targets, and what each can do."""

import functools
import re
from dataclasses import dataclass

from qpipe import plugins

CORES = {
    "cortex-m0": ("scalar",),
    "cortex-m0plus": ("scalar",),
    "cortex-m3": ("scalar",),
    "cortex-m4": ("scalar", "dsp"),
    "cortex-m7": ("scalar", "dsp"),
    "cortex-m23": ("scalar",),
    "cortex-m33": ("scalar", "dsp"),
    "cortex-m35p": ("scalar", "dsp"),
    "cortex-m55": ("scalar", "dsp", "mve"),
    "cortex-m85": ("scalar", "dsp", "mve"),
}
"""The instruction sets that CMSIS-NN can use on each core. The last is the default."""


@dataclass(frozen=True)
class Npu:
    macs: tuple[int, ...]
    tosa: str
    product: int
    """How a command stream names this NPU."""
    cpu: str
    system_config: str
    memory_mode: str


NPUS = {
    "u55": Npu((32, 64, 128, 256), "+u55", 0, "cortex-m55", "Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": Npu((256, 512), "+u55", 1, "cortex-m55", "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": Npu((128, 256, 512, 1024, 2048), "+cf", 2, "cortex-m85", "Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
"""The defaults are ExecuTorch's own."""

_TOSA_EXTENSIONS = {"int": ("int16", "int4", "var", "cf"), "fp": ("bf16", "fp8e4m3", "fp8e5m2", "fft", "var", "cf")}
_ALL_SCHEMES = ("a8w8", "a16w8", "a8w4")
_ALL_IO = ("float", "int8", "uint8", "int16")


@dataclass(frozen=True)
class Target:
    """What the driver knows of a target. A plugin adds one through the entry point `qpipe.targets`."""

    name: str
    family: str
    backend: str
    """`module:Class` of the worker's backend."""
    schemes: tuple[str, ...] = ("a8w8",)
    io: tuple[str, ...] = ("float",)
    options: tuple[str, ...] = ()
    """The keys under `target:` that apply, besides `name`."""
    runs_float: bool = True
    delegates: bool = True

    @property
    def npu(self) -> Npu | None:
        return NPUS[self.name.split("-")[1]] if self.family == "ethos-u" else None


def _backend(name: str) -> str:
    return f"qpipe.worker.backends.{name}"


def _tosa(name: str) -> Target:
    integer = "int" in name.split("+")
    return Target(
        name,
        "tosa",
        _backend("tosa:Tosa"),
        _ALL_SCHEMES if integer else (),
        _ALL_IO if integer else ("float",),
        runs_float="fp" in name.split("+"),
    )


@functools.cache
def targets() -> dict[str, Target]:
    vela = ("cpu", "isa", "system_config", "memory_mode", "optimise", "vela_config", "vela_flags")
    known = [
        *(
            Target(f"ethos-{name}-{macs}", "ethos-u", _backend("ethos_u:EthosU"), _ALL_SCHEMES, _ALL_IO, vela, False)
            for name, npu in NPUS.items()
            for macs in npu.macs
        ),
        *(
            Target(
                core, "cortex-m", _backend("cortex_m:CortexM"), io=("float", "int8"), options=("isa",), delegates=False
            )
            for core in CORES
        ),
        *(_tosa(f"tosa-1.0+{profile}") for profile in ("int", "fp", "int+fp")),
        Target("vgf", "vgf", _backend("vgf:Vgf"), _ALL_SCHEMES, _ALL_IO, ("tosa",)),
        Target("xnnpack", "xnnpack", _backend("xnnpack:Xnnpack"), io=("float", "int8")),
        Target("portable", "portable", _backend("base:Backend"), schemes=(), delegates=False),
        *plugins.load("targets"),
    ]
    return {target.name: target for target in known}


def is_tosa(name: str) -> bool:
    """Whether this is a TOSA version followed by profiles, and by extensions of those profiles."""
    version, *parts = name.split("+")
    profiles = [part for part in parts if part in _TOSA_EXTENSIONS]
    allowed = {"8k", *profiles, *(extension for profile in profiles for extension in _TOSA_EXTENSIONS[profile])}
    return bool(re.fullmatch(r"tosa-1\.[01]", version) and profiles) and len(allowed & set(parts)) == len(parts)


def find(name: str) -> Target | None:
    return targets().get(name) or (_tosa(name) if is_tosa(name) else None)
