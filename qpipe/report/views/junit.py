"""Renders the checks as JUnit test cases, which every CI system can show."""

from xml.etree import ElementTree

from qpipe.report.documents import Report
from qpipe.report.views import terminal
from qpipe.text import printable


def render(report: Report) -> bytes:
    """Renders one case for each check. A warning does not fail its case, since it does not fail the build."""
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name=f"{report.name} for {report.target}")
    for check in report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=f"qpipe.{report.name}", name=check.name)
        findings = [finding for finding in report.findings if finding.check == check.name]
        text = printable("\n\n".join(terminal.finding(finding).plain for finding in findings))
        if errors := [finding for finding in findings if finding.severity == "error"]:
            ElementTree.SubElement(case, "failure", message=printable(errors[0].message)).text = text
        elif findings:
            ElementTree.SubElement(case, "system-out").text = text
        elif check.status == "skipped":
            ElementTree.SubElement(case, "skipped", message=check.reason or "")
    counts = {"tests": "testcase", "failures": "testcase/failure", "skipped": "testcase/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    suite.attrib |= {"errors": "0", "time": f"{sum(stage.seconds for stage in report.stages):.3f}"}
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, "utf-8", xml_declaration=True))
