"""Finds the report of the build that a path names, and never that of another build in the same folder."""

from pathlib import Path

from qpipe.cache.keys import file_digest
from qpipe.errors import UsageError
from qpipe.report.documents import REJECTED, REPORT, Report

LOG = "build.log"


def report_of(path: Path) -> Report:
    """Reads the report for a build's folder, its .pte or a report file, and checks that it describes that program."""
    if not path.exists():
        raise UsageError(f"{path} does not exist", hint="run `qpipe build` first")
    report, folder = Report.find(path)
    program = folder / f"{report.name}.pte" if path.is_dir() else path
    if path.suffix != ".json" and program.is_file() and file_digest(program) != (report.pte and report.pte.sha256):
        hint = "keep a copy of a build's report.json, or of its whole folder, to compare with"
        raise UsageError(f"{program} is not the program that {folder / REPORT} describes", hint=hint)
    if path.is_dir() and (changed := changed_source(report, folder)):
        hint = "compare with its report.json instead, or build it again"
        raise UsageError(f"{changed} is not the file that {folder / REPORT} describes", hint=hint)
    return report


def changed_source(report: Report, folder: Path) -> Path | None:
    """Finds a file of a standalone program that is there, and is no longer as it was built."""
    files = {folder / name: digest for name, digest in report.sources.files.items()} if report.sources else {}
    return next((file for file, digest in files.items() if file.is_file() and file_digest(file) != digest), None)


def later_failure(path: Path) -> Path | None:
    """Returns the folder of a failed build that is newer than the last one that passed, if there is one."""
    if not (path.is_dir() or path.name == REPORT or path.suffix == ".pte"):
        return None
    rejected = (path if path.is_dir() else path.parent) / REJECTED
    return rejected if any((rejected / name).is_file() for name in (REPORT, LOG)) else None


def latest_report(path: Path) -> Report:
    """Reads the report of the last build into the folder, whether or not it passed."""
    if not (rejected := later_failure(path)):
        return report_of(path)
    if path.suffix == ".pte" or not (rejected / REPORT).is_file():
        outcome = "failed its checks" if (rejected / REPORT).is_file() else "did not finish"
        message = f"the last build into {rejected.parent} {outcome}, so what is there is from an earlier one"
        raise UsageError(message, hint=f"see {rejected / LOG}; mend the build, or remove {rejected}")
    return report_of(rejected)
