"""Gathers a program's constants into one structure, which a section can place and a checksum can cover."""

import builtins
import itertools
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from qpipe.worker.backends.standalone.kernels.writer import c_number
from qpipe.worker.backends.tosa.graph import Array

_LONGEST_NAME = 56
"""C99 promises to tell only 63 characters of a name apart."""


@dataclass(frozen=True)
class Member:
    name: str
    values: Array
    alignment: int

    @property
    def c_type(self) -> str:
        return {"float32": "float", "bool": "uint8_t"}.get(self.values.dtype.name, f"{self.values.dtype.name}_t")

    @property
    def rows(self) -> str:
        spell = str if self.values.dtype.kind == "i" and self.values.itemsize < 8 else c_number
        items, width = list(map(spell, self.values.tolist())), {1: 20, 2: 14}.get(self.values.itemsize, 8)
        return "\n".join(f"    {', '.join(items[at : at + width])}," for at in range(0, len(items), width))


class WeightStruct:
    def __init__(self) -> None:
        self._members: dict[tuple[str, int, bytes], Member] = {}
        self._names: set[str] = set()

    def add(self, wanted: str, values: Array, alignment: int = 1) -> str:
        """Gives the name of the member that has these values."""
        if (key := (values.dtype.name, alignment, values.tobytes())) not in self._members:
            stem = wanted if len(wanted) <= _LONGEST_NAME else f"layer_{wanted[6 - _LONGEST_NAME :]}"
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            self._names.add(name := next(x for x in names if x not in self._names))
            self._members[key] = Member(name, values.ravel(), max(alignment, values.itemsize))
        return self._members[key].name

    @property
    def members(self) -> list[Member]:
        """The most aligned come first, so that there is no padding between them."""
        return sorted(self._members.values(), key=lambda member: -member.alignment)

    @property
    def bytes(self) -> int:
        return sum(member.values.nbytes for member in self.members)

    @property
    def crc(self) -> int:
        return zlib.crc32(self._data)

    @property
    def _data(self) -> builtins.bytes:
        return b"".join(member.values.tobytes() for member in self.members)

    def file(self, code_id: int) -> builtins.bytes:
        """Gives the structure behind a header of 16 bytes: a mark, its CRC-32, and the number of its code."""
        return struct.pack("<4sIQ", b"QPW1", self.crc, code_id) + self._data

    @property
    def are_finite(self) -> bool:
        return all(np.isfinite(member.values).all() for member in self.members)
