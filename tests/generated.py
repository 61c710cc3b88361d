"""The files that are generated from the code. `make generate` writes them, and a test fails if they drift."""

import functools
import json
from pathlib import Path

from qpipe.manual import explain
from qpipe.manual.schemas import SCHEMAS
from tests import pass_index


@functools.cache
def files():
    schemas = {f"schemas/{name}.schema.json": json.dumps(make(), indent=2) + "\n" for name, make in SCHEMAS.items()}
    return schemas | explain.pages() | pass_index.files()


if __name__ == "__main__":
    for name, text in pass_index.files().items():  # first, since the pages are made from them
        (Path(__file__).parent.parent / name).write_text(text)
    from tests.npu import reproducers  # which reads the indexes

    for name, data in ({name: text.encode() for name, text in files().items()} | reproducers.files()).items():
        (Path(__file__).parent.parent / name).write_bytes(data)
