"""Runs the clang and the linker that come with the package `ziglang`."""

import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from qpipe.errors import KILLS, Killed, StageError, ToolError
from qpipe.host import disk

_CACHE = "ZIG_GLOBAL_CACHE_DIR"
C_FLAGS = ("-std=c99", "-O2", "-DNDEBUG", "-ffunction-sections", "-fdata-sections")


def home() -> Path:
    if not ((package := importlib.util.find_spec("ziglang")) and package.origin):
        raise ToolError("the package ziglang, which has the C compiler, is not installed", hint="install qpipe again")
    return Path(package.origin).parent


def command(*flags: str) -> list[str]:
    """Calls clang itself. `zig cc` would keep a copy of every object in a cache of its own."""
    return [str(home() / "zig"), "clang", "-nostdlibinc", "-isystem", str(home() / "lib" / "include"), *flags]


def link_command(*flags: str) -> list[str]:
    return [str(home() / "zig"), "cc", "-O2", *flags]


def _cache() -> Path | None:
    """Gives the folder in which zig keeps its support libraries, unless that is read-only, as in some containers."""
    folder = Path(os.environ.get(_CACHE) or platformdirs.user_cache_path("zig"))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def run(words: Iterable[object], folder: Path) -> None:
    """Runs a compiler or a linker in a folder."""
    program, *_ = arguments = list(map(str, words))
    environment = os.environ | {_CACHE: str(_cache() or folder.absolute() / "zig-cache")}
    result = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if -result.returncode in KILLS:
        raise Killed(Path(program).name)
    if result.returncode:
        if "No space left" in result.stderr or disk.is_full(folder):
            raise disk.full(tempfile.gettempdir())
        print(result.stderr)
        lines = [line for line in result.stderr.splitlines() if not line.startswith("collect2")]
        cause = next((line for line in lines if "error" in line), " ".join(lines[:3]))
        raise StageError(f"{Path(program).name} cannot build the C: {cause}")


def version(*compiler: str) -> str:
    """Gives the line in which a compiler names itself."""
    try:
        result = subprocess.run([*compiler, "--version"], capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        hint = "install it, or remove firmware.compiler to use the clang that comes with qpipe"
        message = f"cannot start the compiler {compiler[0]}: {getattr(error, 'strerror', error)}"
        raise ToolError(message, hint=hint, key=("firmware", "compiler")) from None
    return result.stdout.partition("\n")[0]
