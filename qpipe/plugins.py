"""Loads what other packages add through the entry points `qpipe.checks`, `qpipe.fixes` and `qpipe.targets`."""

import functools
import importlib.util
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from qpipe.errors import ToolError

_installed = functools.cache(entry_points)


def declared(group: str) -> list[EntryPoint]:
    return sorted(_installed().select(group=f"qpipe.{group}"))


def load(group: str) -> list[Any]:
    loaded = []
    for point in declared(group):
        try:
            loaded.append(point.load())
        except Exception as error:
            # Going on without a plugin would drop its checks silently.
            raise ToolError(f"the plugin {point.value} does not load: {error}", hint="mend or uninstall it") from error
    return loaded


def sources() -> list[Path]:
    """Finds the code of each plugin that runs in the worker. An editable one changes without being installed again."""
    names = sorted({point.module.partition(".")[0] for group in ("fixes", "targets") for point in declared(group)})
    found = filter(None, map(importlib.util.find_spec, names))
    places = (place for spec in found for place in spec.submodule_search_locations or filter(None, [spec.origin]))
    return [Path(place) for place in places if Path(place).exists()]
