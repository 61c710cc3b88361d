"""Every case builds right by default, and without fixes none is silently wrong."""

import pytest
import yaml

from qpipe import StageError
from tests.support import ZOO, fired, needed, sqnr_on_new_inputs, table

ROWS = {(row["model"], target): row for row in table(ZOO / "cases.tsv") for target in row["targets"].split(",")}
CONTROLS = ("plain_cnn", "residual_inplace", "quiet_linear", "lstm", "small_softmax")
LARGE = ("encoder_layer", "attention")
CRASH_WITHOUT_FIXES = {
    ("computed_weight", "cortex-m55"): "the lower stage failed: .*symmetric weight",
    ("wide_stride_depthwise", "ethos-u55-128"): "the serialize stage failed: .*could not run on NPU",
}


def case(model, target):
    """Plain `make test` builds each fault for one target."""
    is_quick = model not in (*CONTROLS, *LARGE) and ROWS[model, target]["targets"].endswith(target)
    return pytest.param(model, target, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("model", "target"), [case(*key) for key in ROWS])
def test_a_case_builds_right(build, model, target):
    row = ROWS[model, target]
    report = build(f"cases:{model}", target, **yaml.safe_load(row["extra"]))
    assert report.passed
    assert sqnr_on_new_inputs(report, f"cases:{model}") >= 24
    if row["expect"] == "integer":
        assert fired(report) == ({"state"} if model == "state_cat" else set())  # whose state is not tied
    if model in CONTROLS:
        assert not needed(report), "a healthy model needs no repair"


@pytest.mark.slow
@pytest.mark.parametrize(("model", "target"), [key for key in ROWS if key[0] not in (*CONTROLS, "encoder_layer")])
def test_without_fixes_a_case_is_not_silently_wrong(build, model, target):
    extra = yaml.safe_load(ROWS[model, target]["extra"])
    if cause := CRASH_WITHOUT_FIXES.get((model, target)):
        with pytest.raises(StageError, match=cause):
            build(f"cases:{model}", target, fixes="none", **extra)
        return
    unfixed = build(f"cases:{model}", target, fixes="none", **extra)
    if unfixed.passed and "quantization-error" not in fired(unfixed):
        assert sqnr_on_new_inputs(unfixed, f"cases:{model}") >= 24
        if needed(build(f"cases:{model}", target, **extra)) - needed(unfixed):
            assert "cpu-fallback" in fired(unfixed), "what a fix spared the CPU has to be named without it"
