"""Run the checks and add up what they say."""

from collections.abc import Iterable
from typing import Literal

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.errors import ToolError
from qpipe.facts import Facts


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
    outcomes, findings = [], []
    for check in checks:
        found: list[Finding] = []
        reason = None
        try:
            if check.severity == "off":
                raise Skip("it is turned off")
            for finding in check.run(evidence):
                severity = "error" if strict else check.severity or finding.severity
                if (finding := finding.model_copy(update={"check": check.name, "severity": severity})) not in found:
                    found.append(finding)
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
        findings += found
    return Verdict(checks=outcomes, findings=sorted(findings, key=lambda finding: finding.severity))
