"""Reads XNNPACK's blobs. The runtime in ExecuTorch's wheel runs them itself."""

import struct

from qpipe.facts.program import Slot
from qpipe.worker.pte.flat_tables import FlatTable
from qpipe.worker.pte.support import DelegateSupport, Signature

_TYPES = {
    1: (4, True),
    2: (2, True),
    3: (1, False),
    4: (1, False),
    5: (4, False),
    12: (4, False),
    14: (2, True),
}
_APPROXIMATE_GELU = 48
"""This is the one kind of node that came after ExecuTorch 1.2, with 1.6."""


class Subgraphs(DelegateSupport):
    def engine(self, native: bool) -> str:
        return "XNNPACK"

    def read(self, blob: bytes) -> Signature:
        start, size = struct.unpack_from("<II", blob, 10) if blob[4:8] == b"XH00" else (0, len(blob))
        graph = FlatTable(blob[start : start + size], 0)
        entries = graph.records(2)
        values = [entry.record(1).record(0) if entry.number(0, "B") == 2 else entry.record(1) for entry in entries]
        external = sorted((value for value in values if value.number(5)), key=lambda value: value.number(4))

        def slot(value: FlatTable) -> Slot:
            size, is_float = _TYPES[value.number(0, "B")]
            return Slot(shape=value.numbers(2, "I"), element_bytes=size, is_float=is_float)

        inputs, outputs = ([slot(value) for value in external if value.number(5) & flag] for flag in (1, 2))
        is_recent = any(node.number(0, "B") == _APPROXIMATE_GELU for node in graph.records(1))
        return Signature(inputs, outputs, least_release=(1, 6) if is_recent else None)
