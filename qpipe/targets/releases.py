"""Names the releases of ExecuTorch that a program can be built for."""

import re

from qpipe.errors import Invalid, suggest

Release = tuple[int, int]

OLDEST: Release = (1, 2)
"""Older runtimes take more from the method allocator than qpipe counts."""
NEWEST: Release = (1, 6)
"""qpipe builds with this one."""
OLDER = "older-executorch"
"""A fix names the builds for any earlier release by this trait."""
BY_RUNTIME = {f"executorch-1.{minor}": (1, minor) for minor in range(OLDEST[1], NEWEST[1] + 1)}


def text(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def known_runtime(given: object) -> object:
    """Validates a value of `target.runtime`."""
    runtimes = ("executorch", *BY_RUNTIME, "standalone")
    if not isinstance(given, str):
        raise Invalid("this is not the name of a runtime", f"choose from: {', '.join(runtimes)}")
    if (name := given.lower()) in runtimes:
        return name
    if not (numbered := re.fullmatch(r"executorch-([0-9]{1,4})\.([0-9]{1,4})(\.\w+)?", name)):
        hint = f"choose from: {', '.join(runtimes)}" if name.startswith("executorch") else suggest(name, runtimes)
        raise Invalid(f'unknown runtime "{given}"', hint)
    release = int(numbered[1]), int(numbered[2])
    if release < OLDEST:
        hint = f"the oldest is executorch-{text(OLDEST)}; on a microcontroller, `runtime: standalone` needs none"
        raise Invalid(f"ExecuTorch {text(release)} is too old for qpipe's programs", hint)
    if release > NEWEST:
        hint = f"the newest is executorch-{text(NEWEST)}, which qpipe builds with"
        raise Invalid(f"ExecuTorch {text(release)} is newer than qpipe knows", hint)
    raise Invalid(f'unknown runtime "{given}"', f"a release has two numbers, so write executorch-{text(release)}")
