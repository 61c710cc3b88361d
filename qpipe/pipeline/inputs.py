"""The files that a build is made from."""

from pathlib import Path

from qpipe.cache import keys
from qpipe.pipeline.builder import Build
from qpipe.spec.fields import Reference


def named_paths(settings: object) -> list[Path]:
    values = (value.file if isinstance(value, Reference) else value for _, value in keys.leaves(settings))
    return [value for value in values if isinstance(value, Path)]


def traced_files(build: Build) -> list[Path]:
    """What the user's code was seen to read, but for downloads and the system's own files."""
    return [
        seen.paths(folders)[0]
        for seen, folders in build.reads()
        if seen.kind == "file" and seen.digest not in (None, "folder") and seen.folder is not None
    ]
