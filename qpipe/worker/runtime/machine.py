"""Defines a machine that runs a compiled C program, and makes one of this process."""

import ctypes
import tempfile
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path

from qpipe.host import clang
from qpipe.worker.pte.support import AddressSpace, StandInDriver

HEADERS = Path(__file__).with_name("libc")


class Processor(AddressSpace):
    name: str
    _driver: StandInDriver | None = None
    _refusal: Exception | None = None

    def attach(self, driver: StandInDriver | None) -> None:
        """Lets a driver serve the program's requests."""
        self._driver = driver

    def _serve(self, request: int) -> None:
        """An exception cannot pass through the program, so it waits for `_raise_refusal`."""
        assert self._driver
        try:
            self._driver.serve(self, request)
        except Exception as error:
            self._refusal = self._refusal or error

    def _raise_refusal(self) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    @abstractmethod
    def has(self, function: str) -> bool: ...

    @abstractmethod
    def call(self, function: str, *arguments: int) -> int:
        """Returns the register that holds a function's result. If the program faults, it raises `Failed`."""


class Host(Processor):
    """A fault here ends the process, so that should be a fork."""

    name = "the host"

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def attach(self, driver: StandInDriver | None) -> None:
        super().attach(driver)
        if driver:
            self._callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(self._serve)
            ctypes.c_void_p.in_dll(self._library, "qpipe_request").value = ctypes.cast(
                self._callback, ctypes.c_void_p
            ).value

    def has(self, function: str) -> bool:
        return hasattr(self._library, function)

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def call(self, function: str, *arguments: int) -> int:
        entry = getattr(self._library, function)
        entry.restype = ctypes.c_size_t
        result = int(entry(*map(ctypes.c_size_t, arguments)))
        self._raise_refusal()
        return result


def compile_for_host(sources: Iterable[str | Path], library: Path) -> None:
    """Makes a shared library, which takes `memcpy` and libm from the process that loads it."""
    with tempfile.TemporaryDirectory() as name:
        # Without the last two, a name such as `model_init` could resolve to another library's.
        flags = *clang.C_FLAGS, "-fno-stack-protector", "-fPIC", "-fvisibility=protected"
        clang.run(clang.command(*flags, f"-isystem{HEADERS}", "-c", *map(str, sources)), folder := Path(name))
        objects = sorted(file.name for file in folder.iterdir())
        clang.run(clang.link_command("-shared", "-nostdlib", "-rtlib=none", "-s", *objects, "-o", "host.so"), folder)
        library.write_bytes((folder / "host.so").read_bytes())
