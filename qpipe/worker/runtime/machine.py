"""Defines a machine that runs a compiled C program, and makes one of this process."""

import ctypes
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from qpipe.host import clang

HEADERS = Path(__file__).with_name("libc")


class Processor(ABC):
    name: str

    @abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def call(self, function: str, *arguments: int) -> int:
        """Returns the register that holds a function's result. If the program faults, it raises `Failed`."""


class Host(Processor):
    """A fault here ends the process, so that should be a fork."""

    name = "the host"

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def call(self, function: str, *arguments: int) -> int:
        entry = getattr(self._library, function)
        entry.restype = ctypes.c_size_t
        return int(entry(*map(ctypes.c_size_t, arguments)))


def compile_for_host(sources: Iterable[Path], library: Path) -> None:
    """Makes a shared library, which takes `memcpy` and libm from the process that loads it."""
    with tempfile.TemporaryDirectory() as name:
        # Without the last two, a name such as `model_init` could resolve to another library's.
        flags = *clang.C_FLAGS, "-fno-stack-protector", "-fPIC", "-fvisibility=protected"
        clang.run(clang.command(*flags, f"-isystem{HEADERS}", "-c", *map(str, sources)), folder := Path(name))
        objects = sorted(file.name for file in folder.iterdir())
        clang.run(clang.link_command("-shared", "-nostdlib", "-rtlib=none", "-s", *objects, "-o", "host.so"), folder)
        library.write_bytes((folder / "host.so").read_bytes())
