"""Runs one trial, which is an ordinary build whose failure does not stop the sweep."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from qpipe.errors import StageError, UsageError
from qpipe.outputs import publish
from qpipe.outputs.folder import Content
from qpipe.pipeline.builder import Build
from qpipe.pipeline.project import Project
from qpipe.pipeline.reruns import TimeLimit
from qpipe.pipeline.tuner import Tuner
from qpipe.pipeline.tuner.trials import describe
from qpipe.report.documents import Report
from qpipe.sweep.results import Status

SPEC = "spec.yaml"


@dataclass(frozen=True)
class TrialOutcome:
    status: Status
    reason: str | None = None
    report: Report | None = None
    files: dict[str, Content] = field(default_factory=dict)


def attempt(build: Build, out: Path) -> TrialOutcome:
    """Returns the files without writing them, since this may run on another machine."""
    tuner = Tuner(build)
    try:
        winner = tuner.tune()
        report, files = publish.render(winner, winner.run(), out)
    except (UsageError, StageError) as error:
        return failure(tuner.build, error)
    if report.passed:
        return TrialOutcome("passed", None, report, files)
    return TrialOutcome("infeasible", describe(report.findings[0]), report, files)


def failure(build: Build, error: UsageError | StageError) -> TrialOutcome:
    if isinstance(error, StageError):
        status: Status = "timeout" if isinstance(error, TimeLimit) else "crashed"
        return TrialOutcome(status, error.message, files=publish.crash_files(build, error))
    if error.key == ("model", "args"):  # a mistyped axis, which only the model's signature can reveal
        raise error
    return TrialOutcome("invalid", error.message)


def runner_files(project: Project) -> dict[str, Path]:
    """Finds the words of `verify.command` that name files beside the spec."""
    folder = project.tree.nearest(("verify", "command")).folder
    words = (word for word in project.spec.verify.command if not Path(word).is_absolute())
    return {word: folder / word for word in words if os.path.isfile(folder / word)}  # noqa: PTH113 (any text may come here)


def standalone_spec(project: Project, relative_to: Path | None = None) -> bytes:
    """Writes the whole spec as one file, with absolute paths unless a folder is given."""
    spec = project.spec.model_dump(mode="json", exclude_unset=True, context=relative_to)
    if files := runner_files(project):
        spelled = {
            word: f"./{os.path.relpath(file, relative_to)}" if relative_to else str(file)
            for word, file in files.items()
        }
        spec["verify"]["command"] = [spelled.get(word, word) for word in spec["verify"]["command"]]
    return yaml.dump(spec, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000).encode()


class _Dumper(yaml.SafeDumper):
    """Quotes any text that starts like a number, since PyYAML does not know that `1e3` is one."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if data[:1] in "+-.0123456789" else None)


_Dumper.add_representer(str, _Dumper.represent_str)
