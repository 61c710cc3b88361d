"""Reads flatbuffers for which no Python reader ships."""

import struct

from flatbuffers.table import Table


class FlatTable:
    """Reads a flatbuffer table by field number."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self.data = data
        self.table = Table(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def _offset(self, field: int) -> int:
        return int(self.table.Offset(4 + 2 * field))

    def number(self, field: int, code: str = "I") -> int:
        return struct.unpack_from(f"<{code}", self.data, self.table.Pos + at)[0] if (at := self._offset(field)) else 0

    def record(self, field: int) -> "FlatTable":
        return FlatTable(self.data, self.table.Pos + self._offset(field))

    def _items(self, field: int, size: int) -> range:
        start, count = (self.table.Vector(at), self.table.VectorLen(at)) if (at := self._offset(field)) else (0, 0)
        return range(start, start + size * count, size)

    def records(self, field: int) -> list["FlatTable"]:
        return [FlatTable(self.data, item) for item in self._items(field, 4)]

    def numbers(self, field: int, code: str) -> list[int]:
        return [
            struct.unpack_from(f"<{code}", self.data, item)[0] for item in self._items(field, struct.calcsize(code))
        ]
