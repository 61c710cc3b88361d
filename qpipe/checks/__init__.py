"""Finds the checks, each of which has its own file. A check is a pure function of facts."""

import functools
import importlib
import pkgutil

from qpipe import plugins
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.checks._verdict import Outcome, Verdict, judge

__all__ = ["Check", "Evidence", "Finding", "Outcome", "Skip", "Verdict", "is_about_precision", "judge", "registry"]


def is_about_precision(finding: Finding) -> bool:
    return finding.check in ("accuracy", "quantization-error")


@functools.cache
def registry() -> dict[str, type[Check]]:
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    built_in = [
        value
        for module in modules
        for value in vars(importlib.import_module(module)).values()
        if isinstance(value, type) and issubclass(value, Check) and value.__module__ == module and value is not Check
    ]
    return {check.name: check for check in (*built_in, *plugins.load("checks"))}
