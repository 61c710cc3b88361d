"""Describe a build for its lock file."""

import os

from qpipe.cache import keys
from qpipe.facts.program import ProgramFacts
from qpipe.host.tools import versions
from qpipe.outputs.lock_file import Lock
from qpipe.pipeline.builder import Build
from qpipe.pipeline.inputs import named_paths, traced_files
from qpipe.report.flat import flatten

_DECIDE_THE_BYTES = ("seed", "model", "data", "target", "quantizer", "partitioner", "fixes")


def describe(build: Build) -> Lock:
    """Before the build has run, that is without the traced files and the .pte."""
    spec, home = build.spec, build.project.path.parent
    paths = [path for section in _DECIDE_THE_BYTES for path in named_paths(getattr(spec, section))]
    inputs = {os.path.relpath(path, home): keys.content_digest(path) for path in (*paths, *traced_files(build))}
    tools, program = versions(spec.target.family.tools), build.evidence.get(ProgramFacts)
    # Defaults are left out, so that a setting added by a later release does not break an old lock.
    settings = spec.model_dump(mode="json", include=set(_DECIDE_THE_BYTES), exclude_defaults=True, context=home)
    return Lock(
        tools=tools,
        settings=dict(flatten(settings)),
        inputs=dict(sorted(inputs.items())),
        pte=program and program.sha256,
    )
