"""The trace, the HTML page and JUnit."""

from xml.etree import ElementTree

import pytest
import yaml

import qpipe

U55 = "ethos-u55-128"


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, "cortex-m55"])
def test_trace_finds_the_ill_scaled_layer_and_its_override_helps(cli, spec, target):
    path = spec("faults:ill_scaled", target, checks={"quantization-error": "warning"})
    assert cli("trace", path, "--json").json["worst"][0]["module"] == "1"
    suggested = yaml.safe_load(cli("trace", path).out.partition("An override to try:")[2])
    before, after = (qpipe.build(path, set=keys).metrics["sqnr_db"] for keys in ({}, suggested))
    assert after > before + 6


@pytest.mark.slow
def test_trace_measures_a_layer_after_its_folded_batch_norm(cli, spec):
    layers = cli("trace", spec("faults:linear_bottleneck"), "--json").json["layers"]
    assert [x["op"] for x in layers] == ["input", "conv2d+batch_norm", "conv2d"]
    assert all(min(x["accumulated_db"], x["alone_db"]) > 30 for x in layers)


def test_trace_attributes_the_cycles(cli, digits):
    layers = cli("trace", digits, "--json").json["layers"]
    assert [(x["name"], x["op"], x["runs_on"]) for x in layers[1:3]] == [
        ("features.0.0", "conv2d+batch_norm+relu", "npu"),
        ("features.0.3", "max_pool2d", "npu"),
    ]
    assert sum(x["cycles"] or 0 for x in layers) == pytest.approx(qpipe.build(digits).metrics["npu_cycles"], rel=0.02)
    assert layers[-1]["accumulated_db"] < layers[-1]["alone_db"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "target", "where"),
    [
        ("cases:conv_relu_cat", U55, "partition 0"),
        ("cases:relu_after_view", "cortex-m55", "aten::relu"),
        ("cases:conv_relu_cat", "cortex-m55", "aten::convolution"),
    ],
)
def test_trace_names_what_diverges_first(cli, spec, model, target, where):
    assert where in cli("trace", spec(model, target, fixes="none"), "--json").json["divergence"]["where"]
    assert cli("trace", spec(model, target), "--json").json["divergence"] is None


def test_the_page(browser, digits):
    qpipe.build(digits, set={"outputs": ["html"], "checks.budget.ram": "1k"})
    page = browser("build/digits/rejected/report.html")
    assert page.inner_text("#verdict") == "Failed"
    assert "error[budget]" in page.inner_text(".finding")
    assert page.locator("#graph g.npu").count() == 6
    assert "Vela's estimate" in page.inner_text("#provenance")
    page.click("#layers th:has-text('Cycles')")
    cycles = [
        int(text.replace(",", "")) for text in page.locator("#layers td:last-child").all_inner_texts() if text.strip()
    ]
    assert cycles == sorted(cycles)


@pytest.mark.slow
def test_a_module_named_like_a_tag_stays_text(browser, build):
    build("faults:named_like_html", outputs=["html"], name="<b>")
    page = browser("build/<b>/report.html")
    assert "<img src=x onerror=alert(1)>" in page.inner_text("#layers")
    assert (page.locator("img").count(), page.inner_text("h1")) == (0, "Passed: <b> for cortex-m55")


def test_a_build_that_stopped_early_still_has_a_page(browser, build):
    build("faults:python_state", outputs=["html"])
    assert "export-mismatch" in browser("build/model/rejected/report.html").inner_text(".finding")


def test_junit(build):
    report = build("cases:relu_after_view", fixes="none", outputs=["junit"])
    suite = ElementTree.parse("build/model/rejected/junit.xml").find("testsuite")
    assert {case.get("name") for case in suite.findall("testcase[failure]")} == {"kernel-dtype", "lowering-mismatch"}
    assert (suite.get("tests"), suite.get("failures")) == (str(len(report.checks)), "2")
