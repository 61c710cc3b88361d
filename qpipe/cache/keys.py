"""Computes cache keys from contents and versions, and never from a path, a time or a file's metadata."""

import functools
import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from qpipe import plugins
from qpipe.cache.files import visible_files, visible_folders
from qpipe.errors import UsageError
from qpipe.jobs import Artifact
from qpipe.spec.fields import Reference
from qpipe.spec.sections import ModelSpec

PACKAGE = Path(__file__).parent.parent
_FORMAT = 3
"""Raise this when observations change their layout or meaning, so that older entries are not found."""


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(path: Path) -> str:
    try:
        if path.is_dir():
            return digest([(file.relative_to(path).as_posix(), file_digest(file)) for file in visible_files(path)])
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is neither a file nor a folder", hint="save what it gives to a file")
        return file_digest(path)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Yields the settings, files and artifacts inside a job, by dotted name."""
    children: list[tuple[object, object]]
    if isinstance(value, Reference):
        yield name, value
        return
    if isinstance(value, BaseModel):
        children = list(value)
    elif isinstance(value, list | tuple) and value:
        children = list(enumerate(value))
    elif isinstance(value, dict) and any(isinstance(child, BaseModel) for child in value.values()):
        children = [(json.dumps(key), child) for key, child in value.items()]
    else:
        yield name, value
        return
    for part, child in children:
        yield from leaves(child, f"{name}.{part}".lstrip("."))


def named_files(settings: object) -> dict[str, Path]:
    """Returns the files and folders that a spec or a part of one names, by dotted key."""
    values = ((name, _file_of(x) if isinstance(x, Reference) else x) for name, x in leaves(settings))
    return {name: value for name, value in values if isinstance(value, Path)}


def _file_of(reference: Reference) -> Path | None:
    """Returns None for a module of an installed package, since the package counts as a whole."""
    if reference.file or _is_built_in(reference):
        return reference.file
    places = (reference.model_copy(update={"folder": folder}) for folder in (reference.folder, *search_path()))
    return next(filter(None, (place.local_file() for place in places)), None)


def describe(job: BaseModel, further: Mapping[str, Path] | None = None) -> dict[str, str]:
    """Describes each input of a job, and any further files, as text that changes exactly when the input does."""

    def text(value: object) -> str:
        match value:
            case Artifact():
                return value.identity
            case Path() if value.is_dir():  # an empty folder may be a class
                files = content_digest(value)
                return f"{files} {digest([x.relative_to(value).as_posix() for x in visible_folders(value)])}"
            case Path():
                return f"{value.suffix.lower()} {content_digest(value)}"
            case Reference():
                return f"{value} {content_digest(file)}" if (file := _file_of(value)) else str(value)
        return json.dumps(value)  # in the order given, which keyword arguments can observe

    inputs = {**(further or {}), **dict(leaves(job))}
    return {name: text(value) for name, value in inputs.items()} | {"surroundings": surroundings()}


def user_code(job: BaseModel) -> list[Reference]:
    """Lists the code in a job that may read anything, so that no key can predict its result."""
    closed = [model.source for _, model in job if isinstance(model, ModelSpec) and _is_closed(model)]
    return [x for _, x in leaves(job) if isinstance(x, Reference) and not _is_built_in(x) and x not in closed]


def _is_built_in(reference: Reference) -> bool:
    return (reference.module or "").startswith(f"{PACKAGE.name}.")


def _is_closed(model: ModelSpec) -> bool:
    """Tells whether the spec's files and the installed packages decide the model."""
    source, arguments = model.source, model.args
    if source.module == "timm":  # what a hub serves under one name may change
        downloads = arguments.get("pretrained", not model.weights) or ":" in (source.name or "")
        return not (downloads or arguments.get("checkpoint_path"))
    # torchvision names each of its downloads by its digest.
    return source.module == "torchvision" or bool(source.file and source.file.suffix in (".pt2", ".tflite"))


def code_folders(job: BaseModel) -> list[Path]:
    """Lists the folders to which the paths of the job's local modules and source lines are relative."""
    return [x.folder for _, x in leaves(job) if isinstance(x, Reference) and not _is_built_in(x)]


def search_path() -> list[Path]:
    """Lists the folders that PYTHONPATH adds for the worker."""
    return [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def speed_ups_setting() -> str:
    """Returns "0" if all speed-ups are off, "-NAME" if one is, and otherwise "1"."""
    setting = os.environ.get("QPIPE_SPEED_UPS", "")
    return setting if setting == "0" or setting.startswith("-") else "1"


@functools.cache
def surroundings() -> str:
    """Digests what every step depends on. The code that a step runs is recorded separately, in its observations."""
    sources = [content_digest(path) for path in plugins.sources()]
    return digest([_FORMAT, sources, speed_ups_setting(), platform.python_version(), sys.platform, platform.machine()])
