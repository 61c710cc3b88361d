"""Shows which programs a change to qpipe alters.

    python -m benchmarks.replay record FILE SPEC... [--set KEY=VALUE]...    before the change
    python -m benchmarks.replay check FILE [--only TEXT]...                 after it

`record` builds each spec, and adds its digests, verdict, fixes, findings and metrics to FILE. `check` builds them all
again, prints what differs, and exits with 1 if anything does. Float results depend on the processor, so run both on
one machine.
"""

import argparse
import hashlib
import json
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import qpipe

NOT_REPRODUCIBLE = {"report.json", "report.html", "junit.xml", "build.log", ".qpipe-files.json"}
"""These files hold times and paths."""


def outcome(build: str) -> dict[str, object]:
    """Runs a build, which is a spec's path and its settings, and returns all that a refactoring must preserve."""
    spec, *settings = shlex.split(build)
    with tempfile.TemporaryDirectory() as out:
        try:
            report = qpipe.build(spec, set=settings, out=out)
        except qpipe.QpipeError as error:
            return {"status": type(error).__name__}
        files = [path for path in sorted(Path(out).rglob("*")) if path.is_file() and path.name not in NOT_REPRODUCIBLE]
        digests = {str(path.relative_to(out)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    return {
        "status": report.status,
        **digests,
        "fixes": [fix.name for fix in report.fixes],
        "findings": [f"{finding.severity} {finding.check}" for finding in report.findings],
        **report.metrics,
    }


def differences(before: dict[str, object], after: dict[str, object]) -> Iterator[str]:
    for key in before | after:
        if before.get(key) != after.get(key):
            yield f"{key}: {before.get(key)} -> {after.get(key)}"


def record(file: Path, specs: list[Path], settings: list[str]) -> None:
    recorded = json.loads(file.read_text()) if file.exists() else {}
    for spec in specs:
        build = shlex.join([str(spec), *settings])
        recorded[build] = outcome(build)
        file.write_text(json.dumps(recorded, indent=2) + "\n")
        print(recorded[build]["status"], build, flush=True)


def check(file: Path, only: list[str]) -> bool:
    recorded = json.loads(file.read_text())
    builds = [build for build in recorded if not only or any(text in build for text in only)]
    if not builds:
        sys.exit(f"{file} has no such build")
    changed = 0
    for build in builds:
        found = list(differences(recorded[build], outcome(build)))
        print("CHANGED" if found else "same", build, *(f"\n  {line}" for line in found), flush=True)
        changed += bool(found)
    print(f"{changed} of {len(builds)} builds changed")
    return not changed


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, checking = commands.add_parser("record"), commands.add_parser("check")
    for command in recording, checking:
        command.add_argument("file", type=Path)
    recording.add_argument("specs", nargs="+", type=Path)
    recording.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    checking.add_argument("--only", action="append", default=[], metavar="TEXT", help="builds whose name has this")
    given = parser.parse_args(arguments)
    if given.command == "check":
        return 0 if check(given.file, given.only) else 1
    record(given.file, given.specs, given.set)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
