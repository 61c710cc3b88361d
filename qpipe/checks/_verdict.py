"""Runs the checks and collects their findings."""

from collections.abc import Iterable, Iterator
from typing import Literal

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.errors import ToolError
from qpipe.facts import Facts
from qpipe.facts.model import ExportFacts
from qpipe.facts.program import ProgramFacts


class Outcome(Facts):
    name: str
    status: Literal["passed", "failed", "skipped"]
    """A check with any finding has failed, even if a warning lets the build pass."""
    reason: str | None = None


class Verdict(Facts):
    checks: list[Outcome]
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def judge(checks: Iterable[Check], evidence: Evidence, strict: bool = False) -> Verdict:
    outcomes, findings = list[Outcome](), list[Finding]()
    for check in checks:
        found: list[Finding] = []
        reason = None
        try:
            if check.severity == "off":
                raise Skip("it is turned off")
            for finding in check.run(evidence):
                severity = "error" if strict else check.severity or finding.severity
                found.append(_placed(finding, evidence).model_copy(update={"check": check.name, "severity": severity}))
        except Skip as skip:
            reason = str(skip)
        except Exception as error:
            if type(check).__module__.startswith("qpipe."):
                raise
            raise ToolError(
                f"the plugin check {check.name} failed: {error!r}", hint="mend it or turn it off"
            ) from error
        status: Literal["passed", "failed", "skipped"] = "failed" if found else "skipped" if reason else "passed"
        outcomes.append(Outcome(name=check.name, status=status, reason=None if found else reason))
        findings += _merged(found)
    return Verdict(checks=outcomes, findings=sorted(findings, key=lambda finding: finding.severity))


def _placed(finding: Finding, evidence: Evidence) -> Finding:
    program, model = evidence.get(ProgramFacts), evidence.get(ExportFacts)
    method = finding.method or (finding.origin.method if finding.origin else None)
    if not method or len(model.methods if model else program.methods if program else ()) < 2:
        return finding.model_copy(update={"method": None})
    return finding.model_copy(update={"method": method, "message": f"in {method}, {finding.message}"})


def _merged(findings: list[Finding]) -> Iterator[Finding]:
    """Merges findings that differ only in their origins."""
    alike: dict[tuple[str | None, ...], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.severity, finding.message, finding.why, finding.hint), []).append(finding)
    for group in alike.values():
        places = list(dict.fromkeys(place for x in group for place in (x.origin, *x.also) if place))
        places = places or [x.origin for x in group[0].details[:1] if x.origin]
        yield group[0].model_copy(update={"origin": next(iter(places), None), "also": places[1:]})
