"""Reads, compares and writes lock files, which record what a build was made from and what came out."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from qpipe.cache import keys
from qpipe.errors import ToolError, UsageError
from qpipe.facts import Facts
from qpipe.facts.precision import Precision, PrecisionFacts, RecoveryFacts
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import GoalChoice, SearchFacts
from qpipe.host.tools import versions
from qpipe.pipeline.builder import Build
from qpipe.pipeline.project import absolute
from qpipe.report.assemble import applied_fixes
from qpipe.report.flat import flatten

_DECIDE_THE_BYTES = (
    *("seed", "model", "methods", "data", "target"),
    *("quantizer", "interface", "partitioner", "goal", "fixes"),
)
_OF_FIRMWARE = {"overlay", "constant_methods"}


class Lock(Facts):
    format: Literal[1] = 1
    tools: dict[str, str]
    settings: dict[str, str]
    inputs: dict[str, str]
    """This holds the digests of files and folders, by their paths relative to the spec."""
    pte: str | None
    """This is the digest of the .pte, or of a standalone program's C."""
    fixes: list[str] = []
    """These fixes were applied."""
    search: GoalChoice | None = None
    """The search for the spec's goal chose this. `--locked` builds it without a search."""
    precision: Precision | None = None
    """The search for a precision chose this. `--locked` builds it without a search."""
    recovered: bool = False
    """This says whether any weights were recovered."""

    def differences(self, now: "Lock") -> Iterator[str]:
        """Describes each mismatch, and skips whatever `now` does not know yet."""
        other_bytes = now.pte and now.pte != self.pte
        for name in sorted(self.tools):
            # An upgrade of qpipe that gives the same program breaks no lock.
            if self.tools[name] != now.tools.get(name) and (name != "qpipe" or other_bytes):
                yield f"{name} is {now.tools.get(name, 'not installed')}, locked at {self.tools[name]}"
        for name in sorted(self.settings.keys() | now.settings.keys()):
            if self.settings.get(name) != now.settings.get(name):
                yield f"{name} is {now.settings.get(name, 'unset')}, locked at {self.settings.get(name, 'unset')}"
        for name in sorted(self.inputs.keys() | now.inputs.keys()):
            if name in self.inputs and name in now.inputs:
                if self.inputs[name] != now.inputs[name]:
                    yield f"{name} has changed"
            elif other_bytes:  # another release may see more or less of what the same code reads
                yield f"{name} is {'new' if name in now.inputs else 'gone'}"
        if other_bytes and "fixes" in self.model_fields_set:
            yield from (f"the fix {name} now applies" for name in now.fixes if name not in self.fixes)
        if now.pte and other_bytes:
            program = "the C" if "standalone" in now.settings.get("target.runtime", "") else "the .pte"
            yield f"{program}'s sha256 is {now.pte[:12]}, locked at {(self.pte or '')[:12]}"

    def require(self, build: Build, path: Path) -> None:
        if found := list(self.differences(describe(build, self.inputs))):
            raise ToolError(
                f"{path.name} does not match: {'; '.join(found)}", hint="if that is intended, build with --lock"
            )


def describe(build: Build, further: Iterable[str] = ()) -> Lock:
    """Describes as much of a build as has run. Those of the `further` files that exist are digested too."""
    spec, home = build.project.spec, build.project.path.parent
    paths = [path for section in _DECIDE_THE_BYTES for path in keys.named_files(getattr(spec, section)).values()]
    paths += filter(Path.exists, (absolute(home / name) for name in further))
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
        settings={key: json.dumps(value, ensure_ascii=False) for key, value in flatten(settings)},
        inputs=dict(sorted(inputs.items())),
        pte=program and program.sha256,
        fixes=[fix.name for fix in applied_fixes(build.evidence)],
        search=found and found.chosen,
        precision=precision and precision.chosen,
        recovered=bool(recovery and recovery.layers),
    )


def read(path: Path) -> Lock:
    try:
        return Lock.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError:
        raise ToolError(f"there is no lock file {path.name}", hint="write one with --lock") from None
    except ValidationError as error:
        raise ToolError(f"{path.name} is not a lock file that this qpipe reads: {error.errors()[0]['msg']}") from None


def require_replaceable(path: Path) -> None:
    if path.exists() and not all(key in path.read_bytes() for key in (b'"tools"', b'"inputs"', b'"pte"')):
        raise UsageError(f"{path} exists, and is not a qpipe lock file", hint="move it away, or rename the spec")


def write(path: Path, lock: Lock) -> None:
    partial = path.with_name(f".{path.name}.qpipe-partial")
    unused = {name for name in ("search", "precision", "recovered") if not getattr(lock, name)}
    try:
        partial.write_text(json.dumps(lock.model_dump(exclude=unused), indent=2, ensure_ascii=False) + "\n", "utf-8")
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
