"""Loads a model from an ONNX or a TFLite file, and compares its graph with that format's own runtime."""

import functools
import importlib
import zipfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from qpipe.errors import QpipeError, ToolError, UsageError
from qpipe.facts.model import FileRuntime
from qpipe.host.children import Child, Died
from qpipe.spec.fields import KERAS_HINT, TORCH_HINT
from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend.imported import codes, tracing
from qpipe.worker.frontend.imported.tracing import SOURCE, Traced
from qpipe.worker.ir import eager
from qpipe.worker.ir.handovers import RESTART
from qpipe.worker.process import failure


@dataclass(frozen=True)
class ImportedFile:
    file: Path
    traced: Traced

    @property
    def runtime(self) -> FileRuntime:
        reader, traced = _reader(self.file.suffix), self.traced
        return FileRuntime(
            name=reader.RUNTIME,
            suffix=self.file.suffix,
            ports=traced.ports,
            is_hybrid=traced.is_hybrid,
            rounds_twice=reader.ROUNDS_TWICE,
        )

    def whole(self) -> bytes:
        data: bytes = _reader(self.file.suffix).whole(self.file)
        return data


class RuntimeRefusal(Exception):
    """Says why a file's own runtime gives no results."""


def on_the_runtime(
    runtime: FileRuntime, data: bytes, calls: Iterable[eager.Sample], feeds: Collection[tuple[int, int]] = ()
) -> Iterator[eager.Sample]:
    """Runs a file in a process of its own, since a runtime may crash on a damaged one. Codes become real values.

    Each of `feeds` has the place of an output, and that of the input which takes it in the next call.
    """
    ports, start = runtime.ports, functools.partial(_reader(runtime.suffix).started, data)
    running: list[Any] = []

    def call(arrays: list[Any], restarts: bool) -> Any:
        try:
            if restarts or not running:
                running[:] = [start([name for name, _ in ports.outputs])]
            return running[0](ports.fixed | dict(zip(ports.inputs, arrays, strict=True)))
        except ModuleNotFoundError:
            return f"it is not installed; qpipe's `{runtime.suffix[1:]}` extra has it"
        except Exception as error:
            return f"it refuses the file, with {failure.summary(error)}"

    with Child(call) as child:
        fed: dict[int, Tensor] = {}
        for sample in calls:
            restarts = eager.event_of(sample) == RESTART
            given = [x if restarts else fed.get(at, x) for at, x in enumerate(sample)]
            child.send(list(map(codes.encoded, given, ports.inputs.values())), restarts)
            try:
                results = child.receive()
            except Died as died:
                died.raise_if_killed(runtime.name)
                results = "it crashes on the file"
            if isinstance(results, str):
                raise RuntimeRefusal(results)
            outputs = tuple(codes.decoded(x, own) for x, (_, own) in zip(results, ports.outputs, strict=True))
            fed = {place: outputs[output] for output, place in feeds}
            yield outputs


def load(spec: ModelSpec) -> ImportedFile:
    file = spec.source.file
    assert file
    _require_its_format(file)
    reader = _reader(file.suffix)
    try:
        return ImportedFile(file, reader.read(file, spec))
    except (QpipeError, MemoryError, OSError):
        raise
    except Exception as error:
        raise tracing.damaged(file.name, failure.summary(error)) from None


def _reader(suffix: str) -> Any:
    try:
        return importlib.import_module(f"qpipe.worker.frontend{suffix}.file")
    except ModuleNotFoundError as error:
        raise ToolError(
            f"{error.name} is not installed", hint="install qpipe with its `onnx` extra", key=SOURCE
        ) from None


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
