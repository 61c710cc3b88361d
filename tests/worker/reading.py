"""Read data as a build does, in this process."""

from pathlib import Path

import numpy as np

from qpipe.facts import Port
from qpipe.spec.sections import DataSpec
from qpipe.worker.frontend.data import readers
from qpipe.worker.frontend.data.query import Query


def records(origin, shape, *, dtype="float32", has_state=False, **keys):
    port = Port(name="x", shape=shape, dtype=dtype)
    return list(
        readers.records(Query(DataSpec(path=origin, **keys), [port], ("data", "evaluation"), has_state), None, 0)
    )


def values(*arguments, **keys):
    """Of all samples, joined along the batch axis."""
    return np.concatenate([record.arrays[0] for record in records(*arguments, **keys)])


def source(code):
    """Of a function `load`. Each folder's has its own name, since Python remembers modules."""
    file = Path(f"source_{abs(hash((code, Path.cwd())))}.py")
    file.write_text(f"import itertools, numpy as np, torch\nfrom torch.utils.data import *\n{code}\n")
    return f"{file}:load"
