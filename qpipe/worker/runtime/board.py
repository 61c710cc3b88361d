"""Calls a standalone program on a board. The other side is `c_api/templates/validation.c.jinja`."""

import math
import struct
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qpipe.facts import places
from qpipe.facts.program import ProgramFacts
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.runtime.serial_link import BoardError, SerialLink

_HELLO, _INIT, _SELF_TEST, _RESET, _WRITE, _RUN = b"H", b"I", b"T", b"Z", b"W", b"R"
_IDENTITY, _DONE, _FAILED, _DAMAGED = b"h", b"d", b"f", b"x"
_PROTOCOL = 1
_COUNTERS = {1: "the DWT cycle counter", 2: "SysTick"}
_LEAST_SECONDS = 10
_SLOWEST_CLOCK = 4e6
"""The default time limit lets a core be this slow, which also leaves room for a build without optimization."""
_CYCLES_PER_CHECKED_BYTE = 100
_GREETING_SECONDS = 0.5


def estimated_cycles(facts: ProgramFacts) -> int:
    return (facts.cpu_cycles or 0) + (facts.npu_cycles or 0)


class Board:
    """`signature` has the feeds. Without `timeout`, the time for an answer follows from the program's estimates."""

    def __init__(
        self, link: SerialLink, facts: ProgramFacts, signature: ProgramSignature, timeout: float | None
    ) -> None:
        self._link, self._facts, self._signature, self._timeout = link, facts, signature, timeout
        self._name = f"the board on {link.port}"
        self._estimate = estimated_cycles(facts)
        self._fed: set[int] = set()
        self.counter: str | None = None
        self.cycles = defaultdict[str, list[int]](list)
        """Each call of a method adds its cycles, or 0 if they are unknown."""

    def start(self, self_test_calls: int) -> None:
        """Makes sure that the board has this very program, and leaves it in its initial state."""
        self._require_this_build(self._greet())
        checking = _CYCLES_PER_CHECKED_BYTE * self._facts.bytes
        self._ask(_INIT, "init", cycles=checking)
        # The samples need not depend on every weight, and the self-test checks their CRC.
        self._ask(_SELF_TEST, "the self-test", cycles=checking + 2 * self_test_calls * self._estimate)

    def restart(self) -> None:
        self._ask(_RESET, "reset")
        self._fed.clear()

    def call(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        own, signature = self._facts.only(method).main, self._signature
        for place, x, declared in zip(places(signature.inputs, method), inputs, own.inputs, strict=True):
            if place not in self._fed:  # the firmware has to have copied those itself
                data = x.to(getattr(torch, declared.dtype)).numpy().tobytes()
                self._ask(_WRITE, "the transfer of an input", place, data)
        number, sizes = self._facts.methods.index(own), [4, *(x.bytes for x in own.outputs)]
        reply = self._ask(_RUN, f"a run of {method}", number, cycles=self._estimate, size=sum(sizes))
        cycles, *outputs = np.split(np.frombuffer(reply, np.uint8), np.cumsum(sizes)[:-1])
        self.cycles[method].append(int.from_bytes(cycles.tobytes(), "little"))
        self._fed |= {signature.feeds[at] for at in places(signature.outputs, method) if at in signature.feeds}
        pairs = zip(outputs, own.outputs, strict=True)
        return [torch.from_numpy(data.copy().view(x.dtype).reshape(x.shape)) for data, x in pairs]

    def _seconds(self, cycles: int = 0) -> float:
        return self._timeout or _LEAST_SECONDS + math.floor(cycles / _SLOWEST_CLOCK)

    def _greet(self) -> bytes:
        """Asks again and again, since opening the port resets some boards, and another build may have left off."""
        link, seconds, is_heard = self._link, self._seconds(), False
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            link.send(_HELLO + bytes(4), seconds)
            for reply in link.frames(_GREETING_SECONDS + link.seconds_for(128)):
                if reply and reply[:1] == _IDENTITY:
                    list(link.frames(_GREETING_SECONDS / 2))  # what it says to greetings that it heard in part
                    return reply[1:]
                is_heard |= reply == _DAMAGED
        if is_heard:
            raise BoardError("link", f"bytes are lost or changed between qpipe and {self._name}")
        if link.received:
            problem = f"{self._name} sent {link.received:,} bytes, and no answer of the validation firmware"
            raise BoardError("no-firmware", f"{problem} at {link.baud} baud")
        raise BoardError("no-firmware", f"{self._name} does not answer within {seconds:g} s")

    def _require_this_build(self, identity: bytes) -> None:
        if identity[:1] != bytes([_PROTOCOL]):
            raise BoardError("build", f"{self._name} has the validation firmware of another release of qpipe")
        methods, wanted = self._facts.methods, self._facts.sha256
        sha256, sizes = _text(identity[2 : 2 + len(wanted)]), identity[2 + len(wanted) :]
        if sha256 != wanted:
            problem = f"{self._name} runs another build: its SHA-256 begins {sha256[:12]}, and this one's {wanted[:12]}"
            raise BoardError("build", problem)
        tensors = [*(x for method in methods for x in method.inputs), *(x for y in methods for x in y.outputs)]
        if sizes != b"".join(struct.pack("<I", x.bytes) for x in tensors):
            raise BoardError("build", f"{self._name} has this program, with the validation files of another build")
        self.counter = _COUNTERS.get(identity[1])

    def _ask(
        self, request: bytes, what: str, number: int = 0, data: bytes = b"", *, cycles: int = 0, size: int = 0
    ) -> bytes:
        """Gives the body of the reply, which has `size` bytes. Nothing is sent twice, so a bad link cannot hide."""
        link, limit, before = self._link, self._seconds(cycles), self._link.received
        seconds = limit + link.seconds_for(len(data) + size)
        link.send(request + struct.pack("<I", number) + data, seconds)
        for reply in link.frames(seconds):
            letter, body = (reply[:1], reply[1:]) if reply else (b"", b"")
            if letter == _IDENTITY:  # to a greeting that had to wait
                before = link.received
            elif letter == _DONE and len(body) == size:
                return body
            elif letter == _FAILED:
                raise BoardError("status", f"{what} fails on {self._name}: {_text(body).removeprefix('qpipe: ')}")
            else:
                way = "to" if letter == _DAMAGED else "from"
                raise BoardError("link", f"bytes were lost or changed on the way {way} {self._name}, in {what}")
        if count := link.received - before:
            raise BoardError("silence", f"{self._name} broke off its answer after {count:,} bytes, in {what}")
        raise BoardError("silence", f"{self._name} went silent for {limit:g} s, in {what}")


def _text(data: bytes) -> str:
    """Makes what a board sent fit for a terminal."""
    return "".join(x if x.isprintable() else "?" for x in data[:300].decode("ascii", "replace"))
