"""Lists the files that a build is known to be made from."""

from pathlib import Path

from qpipe.cache import keys
from qpipe.pipeline.builder import Build


def named_paths(settings: object) -> list[Path]:
    return list(keys.named_files(settings).values())


def imported_files(build: Build) -> list[Path]:
    """Lists the modules that the user's code imported, except those of installed packages."""
    return [seen.file(folders) for seen, folders in build.modules() if seen.folder is not None]
