"""Models the registers, which keep their values from one operation to the next."""

from collections.abc import Mapping
from typing import TypeVar

from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware

T = TypeVar("T")


def signed(value: int, bits: int) -> int:
    value &= (1 << bits) - 1
    return value - (1 << bits) if value >> bits - 1 else value


def choose(choices: Mapping[int, T], code: int, what: str) -> T:
    if code not in choices:
        raise StreamError(f"has {what} {code}, which the interpreter does not know")
    return choices[code]


class Registers(dict[str, Command]):
    """Each register maps to the command that last set it."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def __missing__(self, name: str) -> Command:
        raise StreamError(f"needs the register {name}, which nothing has set")

    def size(self, name: str) -> int:
        """Sizes are stored less one."""
        return self[f"{name}_M1"].parameter + 1

    def address(self, name: str) -> int:
        """Reads a signed address, since a stride may run backwards."""
        return signed(self[name].parameter << 32 | self[name].payload, self.hardware.address_bits)

    def number(self, name: str, is_signed: bool) -> int:
        """Reads a zero point or a bound, which is signed if the tensor's elements are."""
        return signed(self[name].parameter, 16) if is_signed else self[name].parameter
