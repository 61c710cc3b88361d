"""Loads a model from an ONNX or a TFLite file, and compares its graph with that format's own runtime."""

import importlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qpipe.errors import QpipeError, ToolError, UsageError
from qpipe.facts.model import FileRuntime
from qpipe.host.children import Child, Died
from qpipe.spec.fields import KERAS_HINT, TORCH_HINT
from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend.imported import tracing
from qpipe.worker.frontend.imported.tracing import SOURCE, Traced
from qpipe.worker.ir import eager
from qpipe.worker.process import failure


@dataclass(frozen=True)
class ImportedFile:
    file: Path
    traced: Traced

    def expected(self, calls: Sequence[eager.Sample]) -> tuple[FileRuntime, list[eager.Sample]]:
        """Runs the file in a process of its own, since a runtime may crash on a damaged one."""
        reader = _reader(self.file)
        runtime = FileRuntime(name=reader.RUNTIME, is_hybrid=self.traced.is_hybrid)
        with Child(lambda: _on_the_runtime(reader, self, calls)) as child:
            child.send()
            try:
                results = child.receive()
            except Died as died:
                died.raise_if_killed(reader.RUNTIME)
                results = "it crashes on the file"
        if isinstance(results, str):
            return runtime.model_copy(update={"refusal": results}), []
        return runtime, [tuple(torch.tensor(x) for x in own) for own in results]


def load(spec: ModelSpec) -> ImportedFile:
    file = spec.source.file
    assert file
    _require_its_format(file)
    reader = _reader(file)
    try:
        return ImportedFile(file, reader.read(file, spec))
    except (QpipeError, MemoryError, OSError):
        raise
    except Exception as error:
        raise tracing.damaged(file.name, failure.summary(error)) from None


def _reader(file: Path) -> Any:
    try:
        return importlib.import_module(f"qpipe.worker.frontend{file.suffix}.file")
    except ModuleNotFoundError as error:
        raise ToolError(
            f"{error.name} is not installed", hint="install qpipe with its `onnx` extra", key=SOURCE
        ) from None


def _on_the_runtime(reader: Any, imported: ImportedFile, calls: Sequence[eager.Sample]) -> Any:
    try:
        return reader.run(imported.file, imported.traced, calls)
    except ModuleNotFoundError:
        return f"it is not installed; qpipe's `{imported.file.suffix[1:]}` extra has it"
    except Exception as error:
        return f"it refuses the file, with {failure.summary(error)}"


def _require_its_format(file: Path) -> None:
    with file.open("rb") as stream:
        head = stream.read(64)
    found = next((kind for kind, is_it in _signatures(head, file).items() if is_it), None)
    if found == file.suffix:
        return
    if found in (".onnx", ".tflite"):
        raise UsageError(
            f"{file.name} is a {found} file under another name", hint=f"rename it to {file.stem}{found}", key=SOURCE
        )
    what, hint = _OTHER_FILES.get(found, (f"is no {file.suffix} file", "export or download it again"))
    raise UsageError(f"{file.name} {what}", hint=hint, key=SOURCE)


def _signatures(head: bytes, file: Path) -> dict[str, object]:
    names = " ".join(zipfile.ZipFile(file).namelist()) if head.startswith(b"PK") and zipfile.is_zipfile(file) else ""
    return {
        "empty": not head,
        ".tflite": head[4:8] == b"TFL3",
        "pointer": head.startswith(b"version https://git-lfs"),
        "keras": head.startswith(b"\x89HDF") or "model.weights.h5" in names,
        "torch": "data.pkl" in names or "archive_format" in names,
        "page": head.lstrip().lower().startswith((b"<!doctype", b"<html")),
        ".onnx": head.startswith(b"\x08") and head[2:3] != b"\0",  # the field of its format's version
    }


_OTHER_FILES: dict[str | None, tuple[str, str]] = {
    "empty": ("is empty", "copy it again"),
    "pointer": ("is a Git LFS pointer, and not the model", "run `git lfs pull`"),
    "keras": ("is a Keras model", KERAS_HINT),
    "torch": ("is a file of PyTorch's", TORCH_HINT),
    "page": ("is a web page", "download the raw file"),
}
