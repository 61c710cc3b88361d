"""Reads the presets that describe a board."""

from dataclasses import dataclass
from typing import Any

from qpipe import targets
from qpipe.errors import UsageError, suggest
from qpipe.spec import merging


@dataclass(frozen=True)
class BoardPreset:
    name: str
    comments: list[str]
    """The first says which board this is, and any others what its figures count."""
    target: dict[str, Any]
    budget: dict[str, Any]


def boards() -> dict[str, BoardPreset]:
    """Lists the presets that choose a target, but for those that are just a core under its own name."""
    found = {}
    for name, file in merging.presets().items():
        keys = merging.load(file).plain()
        if "target" in keys and not targets.built_in(name):
            lines = file.read_text(encoding="utf-8").splitlines()
            comments = [line.lstrip("# ") for line in lines if line.startswith("#")]
            found[name] = BoardPreset(name, comments, keys["target"], keys.get("checks", {}).get("budget", {}))
    return found


def find(name: str) -> BoardPreset:
    """Finds a board in any case, and with the underscores that Zephyr and PlatformIO write."""
    known, wanted = boards(), name.strip().lower().replace("_", "-")
    if wanted in known:
        return known[wanted]
    if targets.find(wanted):
        hint = f"that is a target, so write --target {wanted}"
    else:
        # A part of a name, such as `pico`, is too short to be near any whole one.
        partly = [board for board in known if wanted and wanted in board]
        hint = f"choose from: {', '.join(partly)}" if partly else suggest(wanted, known)
        hint += " (`qpipe targets` lists the boards; for any other, name its core with --target)"
    raise UsageError(f'unknown board "{name}"', hint=hint)
