"""The regression gate, and what a pull request and GitHub Actions are shown."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from qpipe.report.documents import Report
from tests.support import ROOT

METRICS = {"npu_cycles": 1000, "top1": 0.9, "ram_bytes": 4096, "cpu_operators": 0, "sqnr_db": 30.0}
HOSTILE = "a|b `c` <img src=x> @you #1\n::error::injected\r##[error]x %0A"


def report(path, status="passed", spec=None, **metrics):
    fields = {"checks": [], "findings": [], "name": "m", "target": "t", "pte": None, "stages": [], "fixes": []}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(Report(status=status, metrics=METRICS | metrics, spec=spec or {}, **fields).model_dump_json())
    return path


@pytest.mark.parametrize(
    ("limit", "change", "status"),
    [
        ("npu_cycles:+2%", {"npu_cycles": 1020}, 0),
        ("npu_cycles:+2%", {"npu_cycles": 1021}, 1),
        ("npu_cycles:+2%", {"npu_cycles": 10}, 0),
        ("npu_cycles:+2%", {"npu_cycles": None}, 1),
        ("top1:-0.01", {"top1": 0.89}, 0),
        ("top1:-0.01", {"top1": 0.889}, 1),
        ("top1: 1 %", {"top1": 0.89}, 1),
        ("top1:-0.01", {"top1": 1}, 0),
        ("ram_bytes:+1KiB", {"ram_bytes": 5120}, 0),
        ("ram_bytes:1k", {"ram_bytes": 5121}, 1),
        ("cpu_operators:+50%", {"cpu_operators": 1}, 1),
        ("sqnr_db:-1dB", {"sqnr_db": 28.5}, 1),
        ("top1:-0.01", {"status": "failed"}, 1),
    ],
)
def test_the_gate(cli, limit, change, status):
    arguments = "diff", report("baseline.json"), report("build/report.json", **change)
    result = cli(*arguments, "--fail-on", "npu_cycles:+50%", "--fail-on", limit, "--json")
    assert (result.status, not all(x["passed"] for x in result.json["gate"])) == (status, bool(status))
    assert cli(*arguments).status == 0


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("cycles:+2%", '"npu_cycles"'),
        ("npu_cycles", "write it like"),
        ("top1:+0.01", "write top1:-0.01"),
        ("top1:-1KiB", "not measured in"),
        ("macs:+1", "the baseline has no macs"),
    ],
)
def test_a_limit_that_would_hold_nothing_is_an_error(cli, limit, text):
    result = cli("diff", report("a.json"), report("b.json"), "--fail-on", limit)
    assert (result.status, text in result.err) == (2, True)


def test_the_last_build_that_passed_does_not_stand_in_for_one_that_failed(cli):
    report("build/report.json")
    report("build/rejected/report.json", "failed")
    assert cli("diff", report("baseline.json"), "build", "--fail-on", "top1:-0.01").status == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_as_an_editor_or_a_shell_saved_it(cli, encoding):
    text = json.dumps(json.loads(Path(report("new.json")).read_text()), indent=1)
    Path("baseline.json").write_text(text, encoding, newline="\r\n")
    assert cli("diff", "baseline.json", "new.json", "--fail-on", "top1:0").status == 0


def rendered(markdown):
    return MarkdownIt("commonmark").enable("table").render(markdown)


def test_markdown_keeps_users_text_as_text(cli):
    first, second = report("a.json", spec={"name": "m"}), report("b.json", spec={"name": HOSTILE}, npu_cycles=1100)
    page = rendered(cli("diff", first, second, "--markdown", "--fail-on", "npu_cycles:+2%").out)
    assert "<strong>Failed</strong>: <code>npu_cycles went from 1,000 to 1,100, beyond npu_cycles:+2%</code>" in page
    assert "<td><code>a|b `c` &lt;img src=x&gt; @you #1 ::error::injected" in page
    assert "<td>+10.0%</td>" in page


@pytest.fixture
def actions(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := tmp_path / "summary.md"))
    summary.write_text("Earlier.\n")
    return summary


def commands(result):
    lines = (result.out + result.err).splitlines()
    assert not [line for line in lines if "##[" in line and not line.startswith("::")]
    return [line for line in lines if line.lstrip().startswith("::")]


def test_a_regression_is_annotated_and_summarized(cli, actions):
    first, second = report("a.json", spec={"name": "m"}), report("b.json", spec={"name": HOSTILE}, top1=0.5)
    result = cli("diff", first, second, "--fail-on", "top1:-1%")
    assert commands(result) == ["::error title=qpipe diff::top1 went from 0.9 to 0.5, beyond top1:-1%25"]
    assert actions.read_text().startswith("Earlier.\n### `b.json` against `a.json`")


@pytest.mark.usefixtures("actions")
def test_an_error_in_a_spec_is_annotated_at_its_line(cli):
    Path("a,b.yaml").write_text(f"qpipe: 1\n{json.dumps(HOSTILE)}: 1\n")
    (command,) = commands(cli("validate", "a,b.yaml"))
    assert command.startswith('::error file=a%2Cb.yaml,line=2,title=qpipe::unknown key "a|b')
    assert "%0A::error::injected%0D##[error]x %250A" in command


@pytest.mark.parametrize("count", [10, 11, 25])
@pytest.mark.usefixtures("actions")
def test_no_annotation_is_lost_to_the_ten_that_a_step_shows(cli, count):
    limits = [f"npu_cycles:+{percent}%" for percent in range(1, count + 1)]
    flags = [word for limit in limits for word in ("--fail-on", limit)]
    shown = commands(cli("diff", report("a.json"), report("b.json", npu_cycles=2000), *flags))
    assert len(shown) == 10
    assert [limit for limit in limits if f"beyond {limit}25" not in "".join(shown)] == []
    assert (f"{count - 9} more errors" in shown[-1]) == (count > 10)


@pytest.mark.slow
def test_findings_are_annotated_at_the_models_line(cli, actions, monkeypatch):
    shutil.copytree(ROOT / "recipes" / "conv-relu-cat", "firmware/net")
    monkeypatch.chdir("firmware")
    result = cli("build", "net/conv-relu-cat.yaml", "--set", "fixes=none", "--json")
    assert result.json["status"] == "failed"
    assert "::error file=firmware/net/model.py,line=13,title=qpipe%3A unfused-activation::relu is" in result.err
    assert len(commands(result)) == len(result.json["findings"])
    assert "<td><code>unfused-activation</code></td>" in rendered(actions.read_text())


@pytest.mark.slow
def test_the_commands_of_the_manuals_workflow(cli, digits, monkeypatch):
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "ci.md").read_text(), re.DOTALL)[1])
    lines = [
        step["run"].split() for step in workflow["jobs"]["model"]["steps"] if step.get("run", "").startswith("qpipe")
    ]
    monkeypatch.chdir(digits.parent)
    Path("digits.yaml").rename("kws.yaml")
    assert cli("build", "kws.yaml").status == 0
    shutil.copy("build/kws/report.json", "baseline.json")
    assert [words[1] for words in lines] == ["build", "diff", "cache"]
    assert [cli(*words[1:]).status for words in lines[:2]] == [0, 0]
