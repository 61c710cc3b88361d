"""Every case builds right by default, and without fixes none is silently wrong."""

import pytest
import yaml

from qpipe import StageError
from tests.support import ZOO, applied, fired, sqnr_on_new_inputs, table

SLOW = ("encoder_layer@ethos-u85-256", "attention@ethos-u85-256", "masked_softmax@ethos-u85-256", "lstm@ethos-u55-128")


def case(row, target):
    name = f"{row['model']}@{target}"
    values = f"cases:{row['model']}", target, row["expect"], yaml.safe_load(row["extra"])
    return pytest.param(*values, id=name, marks=[pytest.mark.slow] if name in SLOW else [])


CASES = [case(row, target) for row in table(ZOO / "cases.tsv") for target in row["targets"].split(",")]
CONTROLS = ("plain_cnn", "residual_inplace", "quiet_linear", "lstm", "small_softmax")


@pytest.mark.parametrize(("model", "target", "expect", "extra"), CASES)
def test_case(build, model, target, expect, extra):
    report = build(model, target, **extra)
    if expect == "flagged" and "quantization-error" in fired(report):
        return
    assert report.passed
    assert sqnr_on_new_inputs(report, model) >= 24
    if expect == "integer":
        assert not report.findings
    if not applied(report):
        return
    assert not model.endswith(CONTROLS), "a healthy model needs no fix"

    unfixed = _built_or_none(build, model, target, fixes="none", **extra)
    if unfixed and unfixed.passed and "quantization-error" not in fired(unfixed):
        assert sqnr_on_new_inputs(unfixed, model) >= 24
        assert "cpu-fallback" in fired(unfixed), "what a fix spared the CPU has to be named without it"


def _built_or_none(build, *arguments, **keys):
    try:
        return build(*arguments, **keys)
    except StageError:
        return None
