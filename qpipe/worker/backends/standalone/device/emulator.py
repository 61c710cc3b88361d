"""Defines an emulated core, on which firmware can reach nothing but its own memory."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from qpipe.worker.backends.standalone.device.linking import Image, Segment
from qpipe.worker.pte.support import Failed
from qpipe.worker.runtime.machine import Processor

STACK = Segment(0x7800_0000, 64 << 10)
_PAINT = b"\xa5"


@dataclass(frozen=True)
class CallProfile:
    """Says what one call of a function executed."""

    result: int
    instructions: int
    frequencies: Mapping[int, int]
    """This has how often, or in a sample how often, the instruction at each address ran."""


class Emulator(Processor, AbstractContextManager["Emulator"]):
    """A call that runs beyond `limit` instructions, or far longer than those would take, is stopped."""

    def __init__(self, image: Image, limit: int) -> None:
        self.image, self.limit = image, limit

    @abstractmethod
    def profile(self, function: str, *arguments: int, period: int = 0) -> CallProfile:
        """An emulator that cannot see every instruction samples about one in `period`, and with 0 none."""

    def has(self, function: str) -> bool:
        return function in self.image.symbols

    def call(self, function: str, *arguments: int) -> int:
        return self.profile(function, *arguments).result

    def paint_stack(self) -> None:
        self.write(STACK.address, _PAINT * STACK.size)

    def deepest_stack(self) -> int:
        """Gives the most stack that has been used since it was painted, in whole words."""
        used = len(self.read(STACK.address, STACK.size).lstrip(_PAINT))
        return used + -used % 4

    def stray(self, verb: str, address: int) -> Failed:
        arena = self.image.arena
        if (distance := address - arena.address - arena.size) in range(1 << 16):
            return Failed(f"it {verb} memory {distance} bytes past the end of the arena")
        if (distance := arena.address - address) in range(1 << 16):
            return Failed(f"it {verb} memory {distance} bytes before the arena")
        return Failed(f"it {verb} the address {address:#010x}, which it may not")
