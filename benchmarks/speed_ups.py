"""Counts the function calls that each speed-up saves in a cold build, and prints a Markdown table of their shares.

    python -m benchmarks.speed_ups SPEC [--set KEY=VALUE]... [--only NAME]...

It builds once with all speed-ups, and then once without each. A share is the calls saved over the calls of the build
without that speed-up. Calls of Python and built-in functions count, in every process and from the first import on.
Unlike seconds, they hardly vary with the machine's load. They miss the work inside native code, such as Vela's.
"""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

from qpipe.worker import toolchain
from qpipe.worker.toolchain import patching

COUNTER = """
extern "C" void PyEval_SetProfile(int (*)(void *, void *, int, void *), void *);
enum { CALL = 0, C_CALL = 4 };
static long long *calls;
static int count(void *, void *, int event, void *) {
  if (event == CALL || event == C_CALL) __atomic_fetch_add(calls, 1, __ATOMIC_RELAXED);
  return 0;
}
extern "C" void start(long long *shared) { calls = shared; PyEval_SetProfile(count, 0); }
"""
"""This profiler adds to one number that all processes share, so it loses nothing when a process is killed."""

START_COUNTING = """
import ctypes, mmap, os, threading
folder = os.path.dirname(__file__)
with open(f"{folder}/calls", "r+b") as file:
    calls = ctypes.pointer(ctypes.c_longlong.from_buffer(mmap.mmap(file.fileno(), 8)))
start = ctypes.PyDLL(f"{folder}/counter.so").start
start(calls)
threading.setprofile(lambda *_: start(calls))
"""


def install_counter(folder: Path) -> None:
    """Makes every Python that has the folder on its path count its calls."""
    compiler = [os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", "-x", "c++", "-"]
    subprocess.run([*compiler, "-o", folder / "counter.so"], input=COUNTER, text=True, check=True)
    (folder / "sitecustomize.py").write_text(START_COUNTING)


def count_calls(counter: Path, build: list[str], speed_ups: str) -> int:
    (counter / "calls").write_bytes(bytes(8))
    with tempfile.TemporaryDirectory() as scratch:
        cold = {"QPIPE_CACHE_DIR": f"{scratch}/cache", "QPIPE_REMOTE_CACHE": ""}
        variables = cold | {"PYTHONPATH": str(counter), "QPIPE_SPEED_UPS": speed_ups}
        command = [sys.executable, "-m", "qpipe", "build", *build, "--out", f"{scratch}/out"]
        run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(run.stdout + run.stderr)
    return int.from_bytes((counter / "calls").read_bytes(), sys.byteorder)


def all_speed_ups() -> list[str]:
    for module in pkgutil.iter_modules(toolchain.__path__, f"{toolchain.__name__}."):
        importlib.import_module(module.name)
    return sorted(patching.SPEED_UPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spec")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--only", action="append", choices=(names := all_speed_ups()))
    options = parser.parse_args()
    build = [options.spec, *(f"--set={setting}" for setting in options.set)]
    with tempfile.TemporaryDirectory() as folder:
        install_counter(counter := Path(folder))
        with_all = count_calls(counter, build, "1")
        print(f"With all speed-ups, the build makes {with_all:,} calls.\n")
        print("| Speed-up | Calls saved | Share |\n|---|---|---|", flush=True)
        for name in options.only or names:
            without = count_calls(counter, build, f"-{name}")
            print(f"| `{name}` | {without - with_all:,} | {1 - with_all / without:.1%} |", flush=True)


if __name__ == "__main__":
    main()
