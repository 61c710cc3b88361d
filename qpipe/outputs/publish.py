"""Turn a finished build into files. It starts no job, so nothing here can change the verdict."""

from pathlib import Path

from qpipe import jobs
from qpipe.cache.keys import digest
from qpipe.checks import Verdict
from qpipe.errors import QpipeError, StageError
from qpipe.facts.numerics import TraceFacts
from qpipe.facts.program import ProgramFacts
from qpipe.outputs.folder import Folder
from qpipe.pipeline import steps
from qpipe.pipeline.builder import Build
from qpipe.report.assemble import assemble
from qpipe.report.documents import REPORT, Report

REJECTED = "rejected"
LOG = "build.log"
_DUMP = ".graph.txt"


def render(build: Build, verdict: Verdict, out: Path) -> tuple[Report, dict[str, bytes]]:
    """The report, and every file by its name within `out`. What a failed build makes goes under `rejected/`."""
    files = _program_files(build) if steps.serialize in build.results else {}
    if verdict.passed:
        files |= _firmware_files(build, files[f"{build.spec.name}.pte"])
    prefix = "" if verdict.passed else f"{REJECTED}/"
    views = {"html": "report.html", "junit": "junit.xml"}
    names = [*files, *(name for output, name in views.items() if output in build.spec.outputs), LOG, REPORT]
    report = assemble(build, verdict, out / prefix).model_copy(update={"files": names})
    if "html" in build.spec.outputs:
        from qpipe.report.views import html  # Jinja is slow to import

        files[views["html"]] = html.build_page(
            report, build.evidence.get(TraceFacts), build.spec, build.project.checks, build.trace_error
        ).encode()
    if "junit" in build.spec.outputs:
        from qpipe.report.views import junit

        files[views["junit"]] = junit.render(report)
    files |= {LOG: build.log().encode(), REPORT: report.model_dump_json(indent=2).encode() + b"\n"}
    return report, {prefix + name: data for name, data in files.items()}


def write(out: Path, files: dict[str, bytes]) -> None:
    """A failure replaces only the last failure. A success replaces everything."""
    failed = all(name.startswith(f"{REJECTED}/") for name in files)
    Folder(out).write(files, supersedes=lambda name: not failed or name.startswith(f"{REJECTED}/"))


def write_dumps(folder: Path, dumps: list[Path]) -> None:
    """Numbered through all the steps, in place of an earlier build's."""
    files = {f"{at:03d}-{x.name.partition('-')[2]}{_DUMP}": x.read_bytes() for at, x in enumerate(dumps)}
    Folder(folder).write(files, supersedes=lambda name: name.endswith(_DUMP))


def crash_files(build: Build, error: QpipeError) -> dict[str, bytes]:
    return {f"{REJECTED}/{LOG}": build.log(error).encode()}


def _program_files(build: Build) -> dict[str, bytes]:
    folder = build.folder(steps.serialize)
    try:
        data = (folder / jobs.PROGRAM).read_bytes()
        graphs = {
            f"{jobs.DELEGATES}/{file.name}": file.read_bytes() for file in sorted(folder.glob(f"{jobs.DELEGATES}/*"))
        }
    except OSError:
        data = b""
    if digest(data) != build.evidence[ProgramFacts].sha256:
        raise StageError("the cache changed during the build", hint="run it again")
    return graphs | {f"{build.spec.name}.pte": data}


def _firmware_files(build: Build, pte: bytes) -> dict[str, bytes]:
    spec, files = build.spec, {}
    if {"c-array", "c-api", "model-pte-header"}.intersection(spec.outputs):
        from qpipe.outputs import firmware

        calls = build.folder(steps.self_test) / jobs.CALLS if "c-api" in spec.outputs else None
        files = firmware.render(build.evidence, pte, calls)
    if "bundled" in spec.outputs:
        files[f"{spec.name}.bpte"] = (build.folder(steps.bundle) / jobs.BUNDLE).read_bytes()
    if "etrecord" in spec.outputs:
        files[f"{spec.name}.etrecord"] = (build.folder(steps.lower) / jobs.ETRECORD).read_bytes()
    return files
