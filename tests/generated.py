"""The files that are generated from the code. `make generate` writes them, and a test fails if they drift."""

import functools
import json
from pathlib import Path

from qpipe.manual import explain
from qpipe.manual.schemas import SCHEMAS
from tests.npu import reproducers


@functools.cache
def files():
    schemas = {f"schemas/{name}.schema.json": json.dumps(make(), indent=2) + "\n" for name, make in SCHEMAS.items()}
    return schemas | explain.pages()


if __name__ == "__main__":
    for name, data in ({name: text.encode() for name, text in files().items()} | reproducers.files()).items():
        (Path(__file__).parent.parent / name).write_bytes(data)
