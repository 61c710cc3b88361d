"""What Vela would refuse late, or accept and get wrong, in its configuration."""

import configparser
import functools
import importlib.util
import re
from pathlib import Path

from qpipe.errors import Invalid, ToolError, suggest
from qpipe.text import decode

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


def check_flag(flag: str) -> str:
    if re.search(r"\s", flag) or not flag.startswith("--"):
        raise Invalid(f'"{flag}" is not one flag', "write each as --name or --name=value, with no spaces")
    name, _, value = flag.partition("=")
    # Vela accepts any unambiguous prefix of a flag.
    if own := next((own for own in _OWN_FLAGS if own.startswith(name)), None):
        raise Invalid(f"qpipe sets {own} itself", _OWN_FLAGS[own] and f"use target.{_OWN_FLAGS[own]}")
    for refused, reason in _NOT_FOR_THE_RUNTIME.items():
        if refused.startswith(name) and value != "COP1":
            raise Invalid(f"{flag} gives a program that cannot run: {reason}", "remove it")
    return flag


class VelaConfig:
    """A vela.ini: the user's, or the one that comes with Vela."""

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
        """The name as the file spells it. Vela takes another NPU's system and estimates wrongly."""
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
        """Where `const`, `arena` or `cache` lies, such as `sram`. The defaults are Vela's."""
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
    """A sweep asks at each of its points."""
    return VelaConfig(decode(data, name), name)


@functools.cache
def _bundled() -> Path:
    package = importlib.util.find_spec("ethosu")
    if not (package and package.submodule_search_locations):
        raise ToolError("Vela is not installed", hint="install executorch[ethos-u]")
    return Path(next(iter(package.submodule_search_locations)), "config_files", "Arm", "vela.ini")
