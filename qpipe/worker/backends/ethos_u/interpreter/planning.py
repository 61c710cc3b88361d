"""Gathers what an operation is planned from."""

from dataclasses import dataclass, field

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.blocks import Operand, Reach
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import FeatureMap, Shape, require_sane
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware
from qpipe.worker.backends.ethos_u.interpreter.memory import CONSTANTS, Array, Machine, Regions
from qpipe.worker.backends.ethos_u.interpreter.registers import Registers


@dataclass(frozen=True)
class Fixed:
    """Weights and scales are decoded once, so the stream has to find the same bytes in their place on every run."""

    place: FeatureMap
    data: bytes

    def require_unchanged(self, machine: Machine) -> None:
        if self.place.region == CONSTANTS:
            return
        if (self.place.read(machine) != np.frombuffer(self.data, np.uint8)).any():
            where = f"{self.place.pieces[0].offset:,} of region {self.place.region}"
            raise StreamError(f"takes weights or scales from byte {where}, which no DMA has left there")


@dataclass
class Planning:
    hardware: Hardware
    registers: Registers
    regions: Regions
    known: Machine
    """Its regions hold what DMA has so far copied into them from the constants."""
    kernels: dict[object, Array] = field(default_factory=dict)
    """Decoded kernels are kept, since every stripe of a layer has the same weights."""
    reads: list[Operand] = field(default_factory=list)
    fixed: list[Fixed] = field(default_factory=list)
    """This and `reads` belong to the operation that is being planned."""

    @property
    def cores(self) -> int:
        """Counts the cores in use. Only the U65-512 has two, and its stream turns the second on."""
        if self.hardware.family != "u65":
            return 1
        if (cores := 1 + self.registers["PARALLEL_MODE"].bits(0)) > self.hardware.weight_decoders:
            raise StreamError("uses a second core, which this NPU does not have")
        return cores

    @property
    def output_shape(self) -> Shape:
        """Gives the output's shape before any transposition."""
        height, width, depth = (self.registers.size(f"OFM_{axis}") for axis in ("HEIGHT", "WIDTH", "DEPTH"))
        require_sane(height, width, depth)
        return height, width, depth

    def reading(self, name: str, place: FeatureMap, reach: Reach | None = None) -> FeatureMap:
        self.reads.append(Operand(name, place.claimed(self.regions), reach))
        return place

    def fixed_bytes(self, kind: str, stream: int) -> bytes:
        """Reads one stream of the kind WEIGHT or SCALE."""
        name, region = f"{kind}{stream or ''}", self.registers[f"{kind}_REGION"].bits(0, 3)
        start, length = self.registers.address(f"{name}_BASE"), self.registers[f"{name}_LENGTH"].payload
        place = self.reading(f"{kind.lower()}s", FeatureMap.contiguous(region, start, length))
        self.fixed.append(Fixed(place, place.read(self.known).tobytes()))
        return self.fixed[-1].data
