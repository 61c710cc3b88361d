"""Ordinary layers build in integers and are right, and the manual's table of them is true."""

import re
from pathlib import Path

import pytest
import yaml

import qpipe
from tests import layer_table
from tests.support import ZOO, finding, fired, sqnr_on_new_inputs, table, zoo_spec

pytestmark = pytest.mark.slow

M55, U55 = "cortex-m55", "ethos-u55-128"
ROWS = [(row["model"], target) for row in table(ZOO / "layers.tsv") for target in row["targets"].split(",")]


@pytest.mark.parametrize(("model", "target"), ROWS)
def test_a_layer_builds_in_integers(build, model, target):
    report = build(f"layers:{model}", target)
    assert report.passed
    assert "cpu-fallback" not in fired(report)
    assert sqnr_on_new_inputs(report, f"layers:{model}") >= 24


@pytest.mark.parametrize("target", [M55, U55])
@pytest.mark.parametrize("text", ["choices", "products", "selections", "tables"])
def test_functions_build_in_integers(text, target):
    Path("model.yaml").write_text(yaml.safe_dump(zoo_spec("variants:variant", target, args={"text": text})))
    assert not qpipe.build("model.yaml").findings


@pytest.mark.parametrize("title", layer_table.SECTIONS)
def test_the_table_of_layers_is_what_builds_give(title):
    """But for the U85's column, which would take as long again as any of these."""
    page = layer_table.PAGE.read_text()
    stale = [row for row in layer_table.rows(title, (M55, U55)) if f"\n{row}" not in page]
    alone = layer_table.outcomes(texts := list(layer_table.SECTIONS[title]), "standalone")
    stale += [
        x for x, word in zip(texts, alone, strict=True) if not re.search(rf"`{re.escape(x)}` .* {word} \|\n", page)
    ]
    assert not stale, "run python -m tests.layer_table"


@pytest.mark.parametrize("model", ["gru_cell", "bi_lstm"])
def test_a_recurrent_layer_builds_in_float(build, model):
    report = build(f"layers:{model}", M55, quantizer="none")
    assert (report.findings, report.metrics["sqnr_db"] > 100) == ([], True)


def test_a_fallback_is_named_by_its_layer_and_its_hint_works(build):
    fixes = {"disable": ["recurrent-layer"]}
    fallback = finding(build("layers:gru_cell", M55, fixes=fixes), "cpu-fallback")
    assert (fallback.origin.op, fallback.origin.module) == ("gru_cell", "r")
    assert "allow: [gru_cell]" in fallback.hint
    assert not build("layers:gru_cell", M55, fixes=fixes, checks={"cpu-fallback": {"allow": ["gru_cell"]}}).findings


def test_a_fallback_says_why_a_lowering_declined(build):
    fallback = finding(build("layers:long_cumsum", M55), "cpu-fallback")
    assert fallback.why == 'the fix "reduction" declined, since it would take a matrix of 1,100 by 1,100'
