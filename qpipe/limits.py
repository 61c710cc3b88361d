"""Limits the size of inputs. Each limit is far above real use, so passing one is a mistake to report at once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qpipe.errors import Key, UsageError

_MIB, _GIB = 1 << 20, 1 << 30


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    hint: str

    def require(self, amount: int, subject: str, key: Key | None = None) -> None:
        """Refuses an amount over the limit. `subject` begins the message, as in "walk.csv has"."""
        if amount > self.most:
            message = f"{subject} {amount:,} {self.unit}, and the limit is {self.most:,}"
            raise UsageError(message, hint=self.hint, key=key)


_TAKE_FEWER = "take some of the samples with `limit`"
_MAY_NOT_END = "it may never end: say how many samples to take with `limit`, or return a Dataset"

TENSORS = Limit(1_000, "tensors", "join them with torch.cat or torch.stack")
"""Limits the inputs of one method, and likewise its outputs."""
ELEMENTS = Limit(100_000_000, "elements", "check each size in the shapes of the inputs")
"""Limits all inputs of one method together, and likewise all its outputs."""
IMPORTED_ELEMENTS = Limit(1_000_000_000, "elements", "check each size in the file and under model.inputs")
"""Limits the results of all operators of an ONNX or TFLite file together."""
SUBGRAPH_CALLS = Limit(2_000, "calls", "convert the model for a shorter sequence, or for one step")
"""Limits the branches and loops of a TFLite file together. An iteration calls its condition and its body."""
SAMPLES = Limit(1_000_000, "samples", _TAKE_FEWER)
SAMPLE_BYTES = Limit(64 * _GIB, "bytes of samples", _TAKE_FEWER)
"""These two limit what is taken from one set of data."""
UNSIZED_SAMPLES = Limit(100_000, "samples", _MAY_NOT_END)
UNSIZED_BYTES = Limit(2 * _GIB, "bytes of samples", _MAY_NOT_END)
"""These two limit a source that has no length, such as a generator, unless the spec gives a `limit`."""
ARCHIVE_BYTES = Limit(64 * _GIB, "bytes", "save fewer samples")
"""Limits one array in an .npz, unpacked."""
LOADED_BYTES = Limit(4 * _GIB, "bytes", "divide it into a folder of smaller files")
"""Limits what has to be in memory at once: a .pt file unpacked, an array in column-major order, or one sequence."""
TABLE_BYTES = Limit(512 * _MIB, "bytes", "divide it into a folder of smaller files, or save it as an .npy file")
"""Limits one CSV file."""
PIXELS = Limit(150_000_000, "pixels", "scale it down")
"""Limits one picture, or one frame of it."""


def require_tensors(shapes: Iterable[Sequence[int]], subject: str, key: Key | None = None) -> None:
    """Checks a method's inputs, or its outputs, against the limits. `subject` is like "the outputs of forward"."""
    sizes = list(map(math.prod, shapes))
    TENSORS.require(len(sizes), f"{subject} are", key)
    ELEMENTS.require(sum(sizes), f"{subject} have", key)
