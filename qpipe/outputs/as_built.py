"""Recovers the settings with which a build read its data, so that `qpipe run` reads other files the same way."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from qpipe.facts import FORWARD
from qpipe.facts.model import Reading
from qpipe.report.documents import Report
from qpipe.spec.sections import DataSpec


def settings(report: Report, method: str, given: DataSpec) -> tuple[DataSpec, list[DataSpec]]:
    """Returns `given` with the settings that suit any file, and variants of it to try first. The user's own stay."""
    readings = report.methods.get(method, report).data
    section = (report.spec if method == FORWARD else report.spec["methods"][method]).get("data", {})
    roles = {role: section[role] for role in ("evaluation", "calibration") if section.get(role)}
    rate = next((reading.sample_rate for reading in readings.values() if reading.sample_rate), None)
    data = given.model_copy(update={"sample_rate": rate, "sequences": any(x.get("sequences") for x in roles.values())})
    if given.columns or not given.path:
        return data, []
    name = given.path.name
    same_file_first = sorted(roles, key=lambda role: PurePath(roles[role].get("path") or "").name != name)
    header = {} if given.header is None else {"header": given.header}
    ways = (way | header for role in same_file_first for way in _ways(roles[role], readings.get(role, Reading())))
    distinct = {repr(way): data.model_copy(update=way) for way in ways}
    return data, list(distinct.values())


def _ways(spec: Mapping[str, Any], reading: Reading) -> Iterator[dict[str, Any]]:
    """Yields settings to try, since a new file may lack the labels or the header, or have its columns reordered."""
    if not reading.columns:
        return
    are_labels_outside = bool(reading.classes)
    columns = [] if are_labels_outside and spec["labels"] != "folders" else spec.get("columns", [])
    choices = [{"columns": columns}]
    if not all(name.isdecimal() for name in reading.columns):
        choices.append({"columns": reading.columns})
    if spec.get("labels") and not are_labels_outside:
        choices.append({"columns": columns, "labels": spec["labels"]})
    # To assume a header would cost a file without one its first sample, so it has to have the build's names.
    if spec.get("header"):
        yield {"columns": reading.columns, "header": True}
    for header in (False, None) if spec.get("header") is False else (None,):
        yield from (choice | {"header": header} for choice in choices)
