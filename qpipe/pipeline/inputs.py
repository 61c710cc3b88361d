"""The files that a build is made from."""

from pathlib import Path

from qpipe.cache import keys, store
from qpipe.pipeline.builder import Build
from qpipe.spec.fields import Reference


def named_paths(settings: object) -> list[Path]:
    values = (value.file if isinstance(value, Reference) else value for _, value in keys.leaves(settings))
    return [value for value in values if isinstance(value, Path)]


def traced_files(build: Build) -> list[Path]:
    """What the user's code was seen to read, but for downloads."""
    return [
        keys.code_folders(build.job(step))[seen.folder] / seen.name
        for step, result in build.results.items()
        for seen in store.observations(result.artifact)
        if seen.kind == "file" and seen.digest not in (None, "folder") and not Path(seen.name).is_absolute()
    ]
