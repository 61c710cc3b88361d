"""Formats findings, errors and summaries for a terminal. Text is never parsed as markup, since users write it."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from qpipe import targets
from qpipe.checks import Finding
from qpipe.errors import QpipeError, listing
from qpipe.facts.search import SearchFacts
from qpipe.report.documents import Judged, MethodSummary, Report
from qpipe.report.views import precision
from qpipe.text import display

_COLOURS = {"error": "bold red", "warning": "bold yellow", "passed": "bold green", "failed": "bold red"}
_SHOWN_PER_CHECK = 6
_DONE = {"refinement": "refined", "optimization": "optimized"}


def size(count: float) -> str:
    if count < 1024:
        return f"{count:,.0f} B"
    return f"{count / 1024:,.1f} KiB" if count < 1 << 20 else f"{count / (1 << 20):,.2f} MiB"


def number(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def decibels(value: float | None) -> str:
    return "-" if value is None else "exact" if value >= 200 else f"{value:.1f} dB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Iterable[Sequence[object]], indent: str = "", header: bool = False) -> Text:
    """Pads the columns by hand, so that nothing wraps or is cut when the output is a pipe."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [Text((indent + "  ".join(map(str.ljust, row, widths))).rstrip()) for row in cells]
    if header:
        lines[0].stylize("bold")
    return Text("\n").join(lines)


def error(failure: QpipeError) -> Text:
    text = Text.assemble(("error", _COLOURS["error"]), ": ", (failure.message, "bold"))
    if where := failure.location:
        text.append(f"\n  --> {where}")
        if where.snippet is not None:
            start = max(0, (where.column or 1) - 80)  # a minified file is one long line
            shown = "".join(x if x.isprintable() else " " for x in where.snippet[start : start + 160])
            text.append(f"\n{where.line:>4} | {shown}")
            if where.column:
                text.append(f"\n     | {' ' * (where.column - 1 - start)}").append("^", _COLOURS["error"])
    return text.append(f"\n   = help: {failure.hint}") if failure.hint else text


def finding(item: Finding) -> Text:
    text = Text.assemble((f"{item.severity}[{item.check}]", _COLOURS[item.severity]), ": ", (item.message, "bold"))
    elsewhere = listing(dict.fromkeys(x.module or str(x) for x in item.also if str(x) != str(item.origin)), 4)
    lines = ("  --> ", item.origin), ("   = also: ", elsewhere), ("   = why: ", item.why)
    for prefix, line in (*lines, *(("   = note: ", x) for x in item.details), ("   = help: ", item.hint)):
        text.append(f"\n{prefix}{line}" if line else "")
    return text


def findings(items: Sequence[Finding]) -> Iterator[Text]:
    seen = Counter[str]()
    for item in items:
        seen[item.check] += 1
        if seen[item.check] <= _SHOWN_PER_CHECK:
            yield finding(item).append("\n")
    for check, count in seen.items():
        if count > _SHOWN_PER_CHECK:
            yield Text(f"... and {count - _SHOWN_PER_CHECK} more from {check}; --json lists them all\n")


def verdict(result: Judged, subject: str) -> Text:
    severities, statuses = Counter(x.severity for x in result.findings), Counter(x.status for x in result.checks)
    counts = [plural(count, name) for name, count in severities.items()]
    counts += [f"{plural(statuses['passed'], 'check')} passed", f"{statuses['skipped']} skipped"]
    return outcome(result.status, f"{subject}: {', '.join(counts)}")


def outcome(status: str, what: str) -> Text:
    return Text.assemble((status, _COLOURS[status]), f" {what}")


def requirements(result: Judged) -> Iterator[tuple[str, str]]:
    for library, version in result.requires.items():
        yield "needs", f"{library} {version} or later"


def summary(report: Report) -> Text:
    notes = (Text.assemble(("note", "bold"), f": {x.message}\n   = help: {x.yaml}\n") for x in report.notes)
    lines = [*findings(report.findings), *notes]
    if report.precision and report.precision.chosen.overrides and not report.precision.by_need:
        rules = textwrap.indent(precision.as_yaml(report.precision), "  ")
        lines.append(Text.assemble(("note", "bold"), f": in place of `scheme: auto`, this builds the same:\n{rules}\n"))
    lines += [verdict(report, f"{report.name} for {report.target}"), table(summary_rows(report), indent="  ")]
    return Text("\n").join(lines)


def _precision_rows(report: Report) -> Iterator[tuple[str, str]]:
    if report.precision:
        yield from precision.rows(report.precision, report.passed)
    if (recovery := report.recovery) and recovery.layers and recovery.nearest and recovery.recovered:
        change = f"from {decibels(recovery.nearest.sqnr_db)} to {decibels(recovery.recovered.sqnr_db)}"
        held = plural(recovery.recovered.samples, "calibration sample")
        yield "recovered", f"{plural(recovery.layers, 'weight')}, {change} on {held} held out"


def _data_rows(report: Report) -> Iterator[tuple[str, str]]:
    for role, read in report.data.items():
        parts = [plural(read.samples, "sample") + (f" of {listing(read.columns)}" if read.columns else "")]
        parts += [f"sounds at {read.sample_rate:,} Hz"] if read.sample_rate else []
        parts += [f"in {plural(read.sequences, 'sequence')}"] if read.sequences else []
        parts += [f"labels from {read.labels}"] if read.labels else []
        parts += [f"the classes {listing(read.classes, 12)}"] if read.classes else []
        parts += [f"{plural(read.skipped, 'other file')} skipped"] if read.skipped else []
        yield role, "; ".join(parts)


def _quality_rows(report: Report) -> Iterator[tuple[str, str]]:
    came_quantized = report.reference == "quantized"
    if came_quantized:
        yield "reference", "the model came quantized, so what quantizing lost is NOT measured"
    for name, label in (("top1", "top-1"), ("score", "score")):
        shipped, quantized, own = (
            report.metrics.get(x) for x in (name, f"quantized_{name}", f"{report.reference}_{name}")
        )
        against = f"against {own or 0:.4f} {'for the model as given' if came_quantized else 'in float'}"
        if shipped is not None:
            yield label, f"{shipped:.4f}, {against}"
        elif quantized is not None and not came_quantized:
            yield label, f"{quantized:.4f} as a quantized graph, {against}"
    reference = "the model as given" if came_quantized else "the float model"
    for name, subject in (("agreement", "the program"), ("quantized_agreement", "the quantized graph")):
        if (share := report.metrics.get(name)) is not None:
            yield "agreement", f"{share:.4f}, the share of samples on which {subject} and {reference} choose one class"
            break
    if (share := report.metrics.get("recall")) is not None:
        yield "recall", f"{share:.4f}, the share of the detections of {reference} that the program has too"
    for output in report.quality:
        links = [] if came_quantized else [f"float to quantized {decibels(output.float_to_quantized_db)}"]
        if report.sha256 and not output.is_choice:
            links.append(f"quantized to shipped {decibels(output.quantized_to_shipped_db)}")
        if links:
            yield "SQNR", f"{'the scores behind ' if output.is_choice else ''}{output.name}: {', '.join(links)}"
    if len(report.error_growth) > 1:
        spans = (f"steps {x.first:,} to {x.last:,} {decibels(x.sqnr_db)}" for x in report.error_growth)
        yield "over time", ", ".join(spans)


def _runs_as(summary: Report | MethodSummary) -> str:
    operators = int(summary.metrics["cpu_operators"] or 0)
    if "instructions" in summary.metrics:
        on_the_npu = f"{plural(len(summary.delegates), 'call')} of the NPU, " if summary.delegates else ""
        return f"{on_the_npu}{plural(operators, 'call')} of generated kernels"
    return f"{plural(len(summary.delegates), 'delegate')}, {plural(operators, 'CPU operator')}"


def method_figures(method: MethodSummary) -> str:
    metrics = method.metrics
    parts = [_runs_as(method)]
    parts += [f"{metrics['npu_cycles']:,} NPU cycles"] if "npu_cycles" in metrics else []
    parts += [f"{metrics['instructions']:,} instructions"] if "instructions" in metrics else []
    parts += [f"{metrics['board_cycles']:,} cycles on the board"] if "board_cycles" in metrics else []
    parts += [f"{decibels(metrics['sqnr_db'])} from float"] if "sqnr_db" in metrics else []
    parts += [f"top-1 {metrics['top1']:.4f}"] if "top1" in metrics else []
    parts += [f"agreement {metrics['agreement']:.4f}"] if "agreement" in metrics else []
    return ", ".join(parts)


def _ram(report: Report) -> str:
    tensors, runtime = (report.metrics.get(name) or 0 for name in ("ram_bytes", "runtime_ram_bytes"))
    total = report.metrics.get("total_ram_bytes") or tensors
    rest = "the stack and variables" if report.sources else "the runtime"
    parts = {"tensors": tensors, rest: runtime, "the program": total - tensors - runtime}
    shares = ", ".join(f"{size(count)} for {what}" for what, count in parts.items() if count)
    uses_heap = any(targets.delegate_kind(x.backend).uses_heap for x in report.delegates)
    ports = (*report.inputs, *(port for method in report.methods.values() for port in method.inputs))
    greatest = dict.fromkeys(f"{x.name} = {x.max}" for port in ports for x in port.varies)
    shares += f", at {listing(greatest)}" if greatest else ""
    return f"{size(total)}: {shares}" + ("; the delegate's heap comes on top" if uses_heap else "")


def _board_rows(report: Report) -> Iterator[tuple[str, str]]:
    metrics = report.metrics
    if "board_cycles" in metrics:
        latency = f", or {metrics['board_latency_ms']:,.4g} ms" if "board_latency_ms" in metrics else ""
        yield "board", f"{metrics['board_cycles']:,} cycles{latency}, {report.provenance['board_cycles']}"
    elif "board_sqnr_db" in metrics:
        yield "board", "no cycles were measured: the core has no counter that runs, or a call is too long for it"


def search_outcome(search: SearchFacts) -> str:
    if not search.trials:
        return f"{search.goal}: {search.chosen}, as the lock file says"
    change = f", {abs(search.gain):.1%} {'less' if search.gain > 0 else 'more'} than the default" if search.gain else ""
    if search.added_kernels:
        change += f"; it adds the kernels {listing(search.added_kernels)}"
    return f"{search.goal}: the best of {len(search.trials)} is {search.chosen}{change}"


def summary_rows(report: Report) -> Iterator[tuple[str, str]]:
    metrics = {name: value for name, value in report.metrics.items() if value is not None}
    if not report.sha256:
        yield "report", display(Path(report.folder, "report.json"))
        yield from (*_precision_rows(report), *_data_rows(report), *_quality_rows(report))
        return
    if report.pte:
        program = f"{display(Path(report.pte.path))} ({size(report.pte.bytes)})"
    else:
        program = f"the C files in {display(Path(report.folder))}"
    yield "program" if report.passed else "rejected", program
    yield "runs as", _runs_as(report)
    yield from requirements(report)
    if "flash_bytes" in metrics:
        yield "flash", size(metrics["flash_bytes"]) + (", with an estimate for the runtime" if report.pte else "")
    yield "RAM", _ram(report)
    latency = f", or {metrics['latency_ms']:,.4g} ms" if "latency_ms" in metrics else ""
    if "instructions" in metrics:
        yield "CPU", f"{metrics['instructions']:,} instructions; an estimated {metrics['cpu_cycles']:,} cycles{latency}"
    if "npu_cycles" in metrics:
        tool = targets.estimator(x.backend for x in report.delegates)
        yield "NPU", f"{metrics['npu_cycles']:,} cycles{latency}, by {tool}'s estimate"
    yield from _board_rows(report)
    yield from _precision_rows(report)
    if report.search:
        yield "goal", search_outcome(report.search)
    yield from _data_rows(report)
    yield from _quality_rows(report)
    for name, method in report.methods.items():
        yield "method", f"{name}: {method_figures(method)}"
    for fix in report.fixes:
        places = listing(dict.fromkeys(origin.module or str(origin) for origin in fix.origins) or fix.nodes, 4)
        notes = f" ({listing(fix.notes, 2)})" if fix.notes else ""
        yield _DONE.get(fix.kind, "repaired"), f"{fix.name} at {places}{notes}"
    yield "run by", report.provenance.get("sqnr_db", "nothing: the program has NOT been verified")
    for other in (x for x in ("runner", "board") if f"{x}_sqnr_db" in metrics):
        lowering = decibels(metrics.get(f"{other}_lowering_sqnr_db"))
        yield "and by", f"{report.provenance[f'{other}_sqnr_db']}: {lowering} from quantized"
    yield "stages", ", ".join(f"{x.name} {'cached' if x.cached else f'{x.seconds:.1f} s'}" for x in report.stages)
