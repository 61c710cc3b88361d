"""The compilers, and the headers and libraries in ExecuTorch's wheel."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import ROOT

HERE = Path(__file__).parent
OUT = Path("build/model")
WHEEL = Path(next(iter(find_spec("executorch").submodule_search_locations)))
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
STRICT = [*WARNINGS, "-pedantic"]
"""For C. ExecuTorch's own headers are not pedantic."""
CORES = {
    "cortex-m55": ["-mcpu=cortex-m55", "-mfloat-abi=hard"],
    "cortex-m4": ["-mcpu=cortex-m4"],
    "cortex-m0plus": ["-mcpu=cortex-m0plus"],
}
HEADERS = [
    *("-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS"),
    *(f"-I{WHEEL}/include", f"-I{WHEEL}/include/executorch/runtime/core/portable_type/c10"),
]
RUNTIME = [f"-L{WHEEL}/lib", f"-Wl,-rpath,{WHEEL}/lib,--no-as-needed", "-lexecutorch"]
KERNELS = [f"-Wl,-rpath,{WHEEL}/../torch/lib,--allow-shlib-undefined", "-lexecutorch_kernels_optimized"]
XNNPACK = ["-lexecutorch_backend_xnnpack", "-lexecutorch_threadpool"]


def tool(name, *arguments):
    program = shutil.which(name) or pytest.skip(f"{name} is not installed")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)


def output(name, *arguments):
    """Of a tool that has to succeed."""
    result = tool(name, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_on_the_host(main, folder=OUT, name="model", *flags, driver="emulated"):
    """What a C file prints, linked with a build's C interface and run on the wheel's runtime, if it needs one."""
    if not (folder / f"{name}.pte").exists():
        output("cc", "-std=c99", *STRICT, f"-I{folder}", *flags, main, *folder.glob("*.c"), "-lm", "-o", "main")
        return output("./main")
    output("cc", "-std=c99", *STRICT, "-fPIC", f"-I{folder}", *flags, "-c", main, folder / f"{name}.c")
    objects = f"{Path(main).stem}.o", f"{name}.o"
    output(
        "c++",
        *HEADERS,
        *WARNINGS,
        *flags,
        "-fPIC",
        "-shared",
        folder / f"{name}_api.cpp",
        *objects,
        "-o",
        "main.so",
        *RUNTIME,
    )
    command = [sys.executable, "-m", f"tests.firmware.{driver}", folder / f"{name}.pte", "main.so"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
