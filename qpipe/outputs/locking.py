"""Describes a build for its lock file."""

import os
from pathlib import Path
from typing import Any

from qpipe.cache import keys
from qpipe.facts.precision import PrecisionFacts, RecoveryFacts
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import SearchFacts
from qpipe.host.tools import versions
from qpipe.outputs.lock_file import Lock
from qpipe.pipeline.builder import Build
from qpipe.pipeline.project import absolute
from qpipe.report.assemble import applied_fixes
from qpipe.report.flat import flatten

_DECIDE_THE_BYTES = (
    *("seed", "model", "methods", "data", "target"),
    *("quantizer", "interface", "partitioner", "goal", "fixes"),
)
_OF_FIRMWARE = {"overlay", "constant_methods"}


def describe(build: Build, earlier: Lock | None = None) -> Lock:
    """Describes as much of a build as has run. Any files that an `earlier` lock names are digested too."""
    spec, home = build.project.spec, build.project.path.parent
    paths = [path for section in _DECIDE_THE_BYTES for path in keys.named_files(getattr(spec, section)).values()]
    paths += filter(Path.exists, (absolute(home / name) for name in (earlier.inputs if earlier else ())))
    inputs = {os.path.relpath(path, home): keys.content_digest(path) for path in {*paths, *build.imported_files()}}
    tools, program = versions(spec.target.family.tools), build.evidence.get(ProgramFacts)
    # Defaults are left out, so that a setting added by a later release does not break an old lock.
    included: dict[str, Any] = dict.fromkeys(_DECIDE_THE_BYTES, True) | {"firmware": _OF_FIRMWARE}
    settings = spec.model_dump(mode="json", include=included, exclude_defaults=True, context=home)
    settings["model"].pop("hermetic", None)  # it decides only what runs
    if not settings.get("firmware"):
        settings.pop("firmware", None)
    found, precision = build.evidence.get(SearchFacts), build.evidence.get(PrecisionFacts)
    recovery = build.evidence.get(RecoveryFacts)
    return Lock(
        tools=tools,
        settings=dict(flatten(settings)),
        inputs=dict(sorted(inputs.items())),
        pte=program and program.sha256,
        fixes=[fix.name for fix in applied_fixes(build.evidence)],
        search=found and found.chosen,
        precision=precision and precision.chosen,
        recovered=bool(recovery and recovery.layers),
    )
