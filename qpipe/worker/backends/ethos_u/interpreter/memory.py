"""Models the regions of memory: their sizes while a stream is planned, and their contents while it runs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError

Array = NDArray[Any]

CONSTANTS, SCRATCH, FAST_SCRATCH, INPUTS, OUTPUTS = range(5)
INTERNAL = 0x103
"""This region is the NPU's own SRAM, which only DMA names."""

LARGEST_REGION = 1 << 30
_NAMES = {
    CONSTANTS: "the constants",
    SCRATCH: "the scratch",
    FAST_SCRATCH: "the fast scratch",
    INPUTS: "the inputs' region",
    OUTPUTS: "the outputs' region",
    INTERNAL: "the NPU's own SRAM",
}


class Regions:
    """This class allows or refuses each access, and notes how much of each region is in use."""

    def __init__(self, sizes: dict[int, int]) -> None:
        self.sizes = sizes
        self.used = dict.fromkeys(sizes, 0)

    def claim(self, region: int, start: int, end: int, *, writes: bool = False) -> None:
        verb = "writes" if writes else "reads"
        if region not in self.sizes:
            raise StreamError(f"{verb} region {region}, which the program does not have")
        if writes and region == CONSTANTS:
            raise StreamError("writes to the constants")
        if start < 0 or end > min(self.sizes[region], LARGEST_REGION):
            where = f"{_NAMES[region]} (region {region}, of {self.sizes[region]:,} bytes)"
            raise StreamError(f"{verb} bytes {start:,} to {end:,}, outside {where}")
        self.used[region] = max(self.used[region], end)


@dataclass
class Machine:
    """A machine is all that a stream can change. Every array has the batch as its first axis, or 1 if it is shared."""

    memory: dict[int, Array]
    chain: dict[int, Array] = field(default_factory=dict)
    """The U85 has these buffers between chained operations."""
    accumulators: Array | None = None
    """A U85 operation with no output leaves these for the next."""
    condition: bool = False
    """It is true if the last element that the first sample wrote was not zero."""

    def view(self, region: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Array:
        memory = self.memory[region]
        return np.ndarray((len(memory), *shape), dtype, memory.data, offset, (memory.strides[0], *strides))
