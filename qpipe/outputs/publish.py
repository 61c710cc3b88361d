"""Turns a finished build into files. It starts no job, so nothing here can change the verdict."""

from pathlib import Path
from typing import get_args

from qpipe import jobs
from qpipe.c_api import names
from qpipe.checks import Verdict
from qpipe.errors import QpipeError
from qpipe.facts.program import ProgramFacts
from qpipe.outputs.folder import SOURCES_MARK, Content, Folder, Stored
from qpipe.pipeline import steps
from qpipe.pipeline.builder import Build
from qpipe.report.assemble import assemble
from qpipe.report.builds import LOG
from qpipe.report.documents import REJECTED, REPORT, Report
from qpipe.spec.sections import Package

_DUMP = ".graph.txt"


def program_files(name: str) -> tuple[str, str]:
    """Names the file that marks a folder as a program's, under ExecuTorch and standalone."""
    return f"{name}.pte", f"{names.stem(name)}{SOURCES_MARK}"


def render(build: Build, verdict: Verdict, out: Path) -> tuple[Report, dict[str, Content]]:
    """Returns the report, and every file by its name within `out`. A failed build's files go under `rejected/`."""
    files = _program_files(build) if steps.serialize in build.results else {}
    if verdict.passed:
        files |= _firmware_files(build)
        files |= _packages(build, files)
    if build.spec.has_validation and steps.self_test in build.results:  # also if only the board has failed the build
        from qpipe.outputs.firmware import validation

        files |= validation.render(build.evidence, build.folder(steps.self_test) / jobs.CALLS)
    prefix = "" if verdict.passed else f"{REJECTED}/"
    views = {"html": "report.html", "junit": "junit.xml"}
    written = [*files, *(name for output, name in views.items() if output in build.spec.outputs), LOG, REPORT]
    report = assemble(build, verdict, out / prefix).model_copy(update={"files": written})
    if "html" in build.spec.outputs:
        from qpipe.report.views import html  # Jinja is slow to import

        files[views["html"]] = html.build_page(report, build).encode()
    if "junit" in build.spec.outputs:
        from qpipe.report.views import junit

        files[views["junit"]] = junit.render(report)
    files |= {LOG: build.log().encode(), REPORT: report.model_dump_json(indent=2).encode() + b"\n"}
    return report, {prefix + name: data for name, data in files.items()}


def write(out: Path, files: dict[str, Content], name: str | None = None) -> None:
    """Writes a build's files. `name` is its program's, if it has one.

    A failure replaces only the last failure, and a success replaces everything.
    """
    failed = all(name.startswith(f"{REJECTED}/") for name in files)
    own = program_files(name) if name else ()
    Folder(out, *own).write(files, supersedes=lambda file: not failed or file.startswith(f"{REJECTED}/"))


def write_dumps(folder: Path, dumps: list[Path]) -> None:
    """Writes the graph dumps, numbered across all steps, in place of an earlier build's."""
    files = {f"{at:03d}-{x.name.partition('-')[2]}{_DUMP}": x.read_bytes() for at, x in enumerate(dumps)}
    Folder(folder).write(files, supersedes=lambda name: name.endswith(_DUMP))


def crash_files(build: Build, error: QpipeError) -> dict[str, Content]:
    return {f"{REJECTED}/{LOG}": build.log(error).encode()}


def _program_files(build: Build) -> dict[str, Content]:
    if firmware := build.evidence[ProgramFacts].firmware:
        return {name: Stored.at(build.folder(steps.serialize) / jobs.SOURCES / name) for name in firmware.files}
    graphs = sorted(build.folder(steps.serialize).glob(f"{jobs.DELEGATES}/*"))
    files: dict[str, Content] = {f"{jobs.DELEGATES}/{x.name}": Stored.at(x) for x in graphs}
    return files | {f"{build.spec.name}.pte": _program(build)}


def _program(build: Build) -> Stored:
    return Stored(build.folder(steps.serialize) / jobs.PROGRAM, build.evidence[ProgramFacts].sha256)


def _firmware_files(build: Build) -> dict[str, Content]:
    spec, files = build.spec, dict[str, Content]()
    if spec.has_c_api or {"c-array", "model-pte-header"}.intersection(spec.outputs):
        from qpipe.outputs import firmware

        if spec.target.is_standalone:
            return firmware.beside_sources(build.evidence, build.folder(steps.self_test) / jobs.CALLS)
        calls = build.folder(steps.self_test) / jobs.CALLS if "c-api" in spec.outputs else None
        files = firmware.render(build.evidence, _program(build), calls, build.session)
    if "bundled" in spec.outputs:
        files[f"{spec.name}.bpte"] = Stored.at(build.folder(steps.bundle) / jobs.BUNDLE)
    if "etrecord" in spec.outputs:
        files[f"{spec.name}.etrecord"] = Stored.at(build.folder(steps.lower) / jobs.ETRECORD)
    return files


def _packages(build: Build, files: dict[str, Content]) -> dict[str, Content]:
    if set(get_args(Package)).isdisjoint(build.spec.outputs):
        return {}
    from qpipe.outputs import packages

    return packages.render(build.evidence, files)
