"""The files that are generated from the code. `make generate` writes them, and a test fails if they drift."""

import functools
import json
import textwrap
from pathlib import Path

from qpipe.manual import explain
from qpipe.manual.schemas import SCHEMAS
from tests import pass_index

FILE_OPERATORS = """\
# Operators of ONNX and TFLite files

qpipe [reads](../onnx-and-tflite.md) these operators. It refuses a variant that it does not have by the name of the
attribute. Sizes, axes and paddings have to be constant once the inputs' sizes are known.

## ONNX, from opset 7 on

{}.

## TFLite

{}.
"""


def file_operators():
    from qpipe.worker.frontend.onnx import file as onnx
    from qpipe.worker.frontend.tflite import walker as tflite

    lists = (textwrap.fill(", ".join(f"`{name}`" for name in sorted(x.KINDS)), 119) for x in (onnx, tflite))
    return {"docs/reference/file-operators.md": FILE_OPERATORS.format(*lists)}


@functools.cache
def files():
    schemas = {f"schemas/{name}.schema.json": json.dumps(make(), indent=2) + "\n" for name, make in SCHEMAS.items()}
    return schemas | explain.pages() | pass_index.files() | file_operators()


if __name__ == "__main__":
    for name, text in pass_index.files().items():  # first, since the pages are made from them
        (Path(__file__).parent.parent / name).write_text(text)
    from tests.npu import reproducers  # which reads the indexes

    for name, data in ({name: text.encode() for name, text in files().items()} | reproducers.files()).items():
        (Path(__file__).parent.parent / name).write_bytes(data)
