"""The trace, the HTML page and JUnit."""

import itertools
import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

import qpipe
from qpipe.facts import Origin
from qpipe.facts.numerics import Layer
from qpipe.report.views import drawing

U55 = "ethos-u55-128"


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, "cortex-m55"])
def test_trace_finds_the_ill_scaled_layer_and_its_override_helps(cli, spec, target):
    as_it_is = {"quantizer": {"scheme": "a8w8"}, "fixes": {"disable": ["equalization"]}}
    path = spec("faults:ill_scaled", target, checks={"quantization-error": "warning"}, **as_it_is)
    assert cli("trace", path, "--json").json["worst"][0]["module"] == "1"
    suggested = yaml.safe_load(cli("trace", path).out.partition("An override to try:")[2])
    before, after = (qpipe.build(path, set=keys).metrics["sqnr_db"] for keys in ({}, suggested))
    assert after > before + 6


@pytest.mark.slow
def test_trace_measures_a_layer_after_its_folded_batch_norm(cli, spec):
    layers = cli("trace", spec("faults:linear_bottleneck"), "--json").json["layers"]
    assert [x["op"] for x in layers] == ["input", "conv2d+batch_norm", "conv2d"]
    assert all(min(x["accumulated_db"], x["alone_db"]) > 30 for x in layers)


@pytest.mark.slow
def test_trace_measures_layers_that_equalization_has_rescaled(cli, spec):
    layers = cli("trace", spec("faults:ill_scaled", verify="off"), "--json").json["layers"]
    assert all(min(x["accumulated_db"], x["alone_db"]) > 20 for x in layers)


@pytest.mark.slow
def test_the_override_for_narrow_weights_widens_those_of_every_layer_that_is_blamed(cli, digits):
    document = cli("trace", digits, "--json", "--set", "quantizer={weight_bits: 2, recover: off}").json
    assert document["overrides"] == [{"module": x["module"], "weight_bits": 8} for x in document["worst"]]
    assert len(document["worst"]) == 3


def test_trace_attributes_the_cycles(cli, digits):
    layers = (document := cli("trace", digits, "--json").json)["layers"]
    assert not document["overrides"]  # it is healthy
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


@pytest.mark.slow
def test_a_sum_keeps_the_cycles_that_vela_names_after_its_relu(cli, spec):
    layers = cli("trace", spec("optimizable:residual", U55), "--json").json["layers"]
    cycles = {x["op"]: x["cycles"] for x in layers}
    assert cycles["add"] > 0
    assert not cycles["relu"]


def test_no_edge_runs_behind_a_box():
    for seed in range(40):
        rng, layers = random.Random(seed), []
        for index in range(rng.randint(2, 40)):
            inputs = {
                str(rng.randrange(max(index - reach, 0), index)) for reach in (2, 9)[: rng.choice([1, 2])] if index
            }
            layers.append(Layer(members=[Origin(node=str(index), op="add")], inputs=sorted(inputs), runs_on="npu"))
        picture = drawing.draw(layers)
        corners = np.array([(box.x, box.y) for box in picture.boxes])
        for edge in picture.edges:
            points = np.array(re.findall(r"[ML](-?\d+) (-?\d+)", edge), int)
            along = np.concatenate([np.linspace(*ends, 200) for ends in itertools.pairwise(points)])
            inside = along[:, None] - corners
            assert not ((inside > 0.01) & (inside < (drawing.BOX_WIDTH - 0.01, drawing.BOX_HEIGHT - 0.01))).all(2).any()
            assert ((along >= 0) & (along <= (picture.width, picture.height))).all()


def test_the_page(browser, digits):
    qpipe.build(digits, set={"outputs": ["html"], "checks.budget.ram": "1k"})
    page = browser("build/digits/rejected/report.html")
    assert page.inner_text("#verdict") == "Failed"
    assert "error[budget]" in page.inner_text(".finding")
    assert "is fullest at" in page.inner_text(".finding")
    assert "An override to try" not in page.inner_text("body")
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
