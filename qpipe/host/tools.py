"""Looks up the versions of the toolchain."""

import functools
from importlib.metadata import distributions

_TOOLS = ("qpipe", "executorch", "torch", "torchao", "ethos-u-vela", "tosa-tools")


@functools.cache
def versions(further: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the versions of the packages that decide a program's bytes. `further` names a family's own."""
    found = {tool: next(iter(distributions(name=tool)), None) for tool in (*_TOOLS, *further)}
    return {tool: package.version for tool, package in found.items() if package}
