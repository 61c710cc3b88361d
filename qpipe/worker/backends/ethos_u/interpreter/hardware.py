"""Describes what differs between the NPUs, as far as it decides a result."""

from dataclasses import dataclass
from typing import Self

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError

TABLE_BYTES = 2048
KERNELS_IN_FLIGHT = 2

_FAMILIES = ("u55", "u65", "u85")
_INTERNAL_KIB = {
    "u55": {32: 16, 64: 16, 128: 24, 256: 48},
    "u65": {256: 48, 512: 48},
    "u85": dict.fromkeys((128, 256, 512, 1024, 2048), 2),
}
"""A stream can address this much of the NPU's own SRAM, which on the U85 is only the tables."""


@dataclass(frozen=True)
class Hardware:
    family: str
    macs: int

    @classmethod
    def from_configuration(cls, word: int) -> Self:
        product, macs = word >> 28, 1 << (word & 0xF)
        if product >= len(_FAMILIES) or macs not in _INTERNAL_KIB[_FAMILIES[product]]:
            raise StreamError(f"the stream is for an unknown NPU: product {product} with {macs} MACs")
        return cls(_FAMILIES[product], macs)

    @property
    def is_u85(self) -> bool:
        """The U55 and U65 share an instruction set, and the U85 has its own."""
        return self.family == "u85"

    @property
    def address_bits(self) -> int:
        return 32 if self.family == "u55" else 40

    @property
    def dmas_in_flight(self) -> int:
        return {"u55": 1, "u65": 2, "u85": 4}[self.family]

    @property
    def weight_decoders(self) -> int:
        """Each decoder takes a stream of its own, for a share of the output channels."""
        return min(max(self.macs // 256, 1), 4)

    @property
    def internal_bytes(self) -> int:
        return _INTERNAL_KIB[self.family][self.macs] * 1024

    @property
    def tables_start(self) -> int:
        return self.internal_bytes - TABLE_BYTES

    @property
    def keeps_tables(self) -> bool:
        """On the two smallest U55s, an operation that uses no table has its accumulators in the tables' place."""
        return self.is_u85 or self.macs > 64
