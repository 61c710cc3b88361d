"""What other packages add through the entry points `qpipe.checks`, `qpipe.fixes` and `qpipe.targets`."""

import functools
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from qpipe.errors import ToolError


@functools.cache
def _installed() -> Any:
    return entry_points()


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
