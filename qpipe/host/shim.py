"""Compiles the C++ shim through which the real runtime calls kernels and delegates written in Python."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from qpipe.cache.keys import PACKAGE
from qpipe.errors import ToolError
from qpipe.host import disk

SOURCE = PACKAGE / "worker" / "runtime" / "shim.cpp"
LIBRARY = "shim.so"
_HINT = (
    "install one (Debian: apt install g++; macOS: xcode-select --install) or name it in CXX; "
    "or build without running the program, with `verify: off` in the spec"
)


def compiler() -> list[str] | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    return next((command for command in map(shlex.split, names) if shutil.which(command[0])), None)


def compile_into(folder: Path) -> None:
    if not (command := compiler()):
        raise ToolError("running the program needs a C++ compiler, and none was found", hint=_HINT)
    package = importlib.util.find_spec("executorch")
    homes = map(Path, package.submodule_search_locations or []) if package else ()
    if not (home := next((home for home in homes if (home / "include").is_dir()), None)):
        raise ToolError("ExecuTorch and its headers are not installed", hint="install executorch[ethos-u]")
    flags = [
        *("-std=c++17", "-O0", "-shared", "-fPIC", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS"),
        *(f"-I{home}/include", f"-I{home}/include/executorch/runtime/core/portable_type/c10"),
        *(str(SOURCE), "-o", str(folder / LIBRARY), f"-L{home}/lib", "-lexecutorch"),
    ]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, errors="replace")
    if result.returncode or not (folder / LIBRARY).exists():
        if "No space left" in result.stderr or disk.is_full(folder):
            raise disk.full(tempfile.gettempdir())
        cause = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip())
        raise ToolError(f"the C++ compiler {command[0]} does not work: {cause or 'it wrote nothing'}", hint=_HINT)
