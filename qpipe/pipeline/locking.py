"""Describe a build for its lock file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qpipe.cache import keys, store
from qpipe.cache.lock import Lock
from qpipe.facts.program import ProgramFacts
from qpipe.host.tools import versions
from qpipe.pipeline.builder import Build
from qpipe.spec.fields import Reference

_DECIDE_THE_BYTES = ("seed", "model", "data", "target", "quantizer", "partitioner", "fixes")


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Nested maps as dotted names and JSON texts."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from flatten(child, f"{name}.{key}".lstrip("."))
    else:
        yield name, json.dumps(value, ensure_ascii=False)


def named_paths(settings: object) -> list[Path]:
    values = (value.file if isinstance(value, Reference) else value for _, value in keys.leaves(settings))
    return [value for value in values if isinstance(value, Path)]


def traced_files(build: Build) -> list[Path]:
    """What the user's code was seen to read, but for downloads."""
    return [
        keys.code_folders(build.jobs.job(name))[seen.folder] / seen.name
        for name, step in build.steps.items()
        for seen in store.observations(step.artifact)
        if seen.kind == "file" and seen.digest not in (None, "folder") and not Path(seen.name).is_absolute()
    ]


def describe(build: Build) -> Lock:
    """Before the build has run, that is without the traced files and the .pte."""
    spec, home = build.spec, build.project.path.parent
    paths = [path for section in _DECIDE_THE_BYTES for path in named_paths(getattr(spec, section))]
    inputs = {os.path.relpath(path, home): keys.content_digest(path) for path in (*paths, *traced_files(build))}
    tools, program = versions(spec.target.kind.family == "vgf"), build.evidence.get(ProgramFacts)
    # Defaults are left out, so that a setting added by a later release does not break an old lock.
    settings = spec.model_dump(mode="json", include=set(_DECIDE_THE_BYTES), exclude_defaults=True, context=home)
    return Lock(
        tools=tools,
        settings=dict(flatten(settings)),
        inputs=dict(sorted(inputs.items())),
        pte=program and program.sha256,
    )
