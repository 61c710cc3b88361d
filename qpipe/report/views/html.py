"""Renders pages that work offline: everything is in the one file, and all text is escaped."""

from typing import Any

import jinja2

from qpipe.checks.budget import Budget
from qpipe.facts.numerics import TraceFacts
from qpipe.pipeline.builder import Build
from qpipe.report.documents import Report
from qpipe.report.views import arena, drawing, overrides, precision, terminal, tracing

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"size": terminal.size, "decibels": terminal.decibels, "number": terminal.number}
_TEMPLATES.filters |= {"outcome": terminal.search_outcome, "figures": terminal.method_figures, "yaml": overrides.block}


def page(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html.jinja").render(values)


def build_page(report: Report, build: Build) -> str:
    trace, budget, metrics = build.evidence.get(TraceFacts), build.project.check(Budget), report.metrics
    budgets = [
        ("Program", metrics["pte_bytes"], budget.pte, terminal.size),
        ("Flash", metrics.get("flash_bytes"), budget.flash, terminal.size),
        ("RAM for tensors", metrics["ram_bytes"], budget.ram, terminal.size),
        ("Total RAM", metrics.get("total_ram_bytes"), budget.total_ram, terminal.size),
        ("NPU cycles", metrics["npu_cycles"], budget.npu_cycles, terminal.number),
        ("Stack", metrics.get("stack_bytes"), budget.stack, terminal.size),
        ("Instructions", metrics.get("instructions"), budget.instructions, terminal.number),
        ("CPU cycles, estimated", metrics.get("cpu_cycles"), budget.cpu_cycles, terminal.number),
        ("Cycles on the board", metrics.get("board_cycles"), None, terminal.number),
        ("Latency, estimated", metrics.get("latency_ms"), budget.latency, "{:,.4g} ms".format),
    ]
    return page(
        "build",
        report=report,
        trace=trace,
        trace_error=build.trace_error,
        budgets=[row for row in budgets if row[1] is not None],
        picture=trace and drawing.draw(trace.layers),
        box=(drawing.BOX_WIDTH, drawing.BOX_HEIGHT),
        precision=precision,
        places=tracing.PLACES,
        tracing=tracing,
        arena=arena,
        worst=tracing.worst(trace) if trace else [],
        suggestion=tracing.suggestion(trace, build.spec, report.findings) if trace else [],
    )
