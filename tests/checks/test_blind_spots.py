"""Whole builds of the digits recipe, on which a check could look away."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qpipe
from tests.support import finding, fired, status

pytestmark = pytest.mark.slow

LOST = "(y * 0.001 + 100) - 100"


@pytest.fixture
def giving(digits):
    """Builds the model with an expression of its logits `y` for a result, and one of `x` for an input."""

    def build(result="y", target="xnnpack", given="x", **settings):
        forward = f"    def forward(self, x):\n        y = super().forward({given})\n        return {result}\n"
        digits.with_name("variant.py").write_text(f"from model import Digits\nclass Net(Digits):\n{forward}")
        keys = {key.replace("__", "."): value for key, value in settings.items()}
        return qpipe.build(digits, set={"model.source": "digits/variant.py:Net", "target": target, **keys})

    return build


def edit_samples(name, **changes):
    arrays = dict(np.load(file := f"digits/{name}.npz"))
    np.savez(file, **arrays | {key: change(arrays[key]) for key, change in changes.items() if key in arrays})


@pytest.mark.parametrize(("result", "size"), [("y[:, 0] > 0", 1), ("y.argmax(1)", 8)])
def test_a_board_that_writes_only_zeros(giving, result, size):
    Path("board.sh").write_text(f'head -c {size} /dev/zero > "$2-0.bin"')
    command = ["sh", str(Path("board.sh").absolute()), "{pte}", "{output}"]
    assert status(giving(result, data__evaluation__labels=None), "lowering-mismatch") == "passed"
    assert fired(giving(result, data__evaluation__labels=None, verify__command=command), "error") == {
        "lowering-mismatch"
    }


@pytest.mark.parametrize("quantizer", ["none", "a8w8"])
def test_a_weight_with_nan_is_named(giving, quantizer):
    weights = load_file("digits/weights.safetensors")
    weights[name := next(name for name in weights if name.endswith("running_var"))][3] = np.nan
    save_file(weights, "digits/weights.safetensors")
    report = giving(quantizer=quantizer)
    assert fired(report, "error") == {"float-model"}
    assert f'the weight "{name}" has NaN' in finding(report, "float-model").message


def test_a_nan_is_traced_past_a_mask_and_from_behind_a_choice(giving):
    report = giving("(y.masked_fill(y < 0, -float('inf')).softmax(1) + y.sqrt()).argmax(1)", checks=None)
    found = finding(report, "float-model")
    assert (found.message.partition(" in the")[0], found.origin.line) == ("the result of sqrt has NaN", 5)


def test_forgotten_weights_shifted_labels_and_a_constant_output(giving):
    assert "chance gives" in finding(giving(model__weights=None), "float-model").message
    assert 'the same "output_1"' in finding(giving("y, y * 0"), "float-model").message
    edit_samples("evaluation", label=lambda labels: (labels + 1) % 10)
    assert "chance gives" in finding(giving(), "float-model").message


def test_accuracy_excuses_only_what_it_measures(giving):
    Path("metric.py").write_text("def second(y, labels): return (y[1].argmax(-1).ravel() == labels).float().mean()")
    demanding = {"checks": {"quantization-error": {"warning_db": 90, "error_db": 90}}}

    def severities(result, **settings):
        return {x.message.split('"')[1]: x.severity for x in giving(result, **demanding, **settings).findings}

    assert severities("y, -y") == {"output_0": "warning", "output_1": "error"}
    assert severities("-y, y", verify__metric="metric.py:second") == {"output_0": "error", "output_1": "warning"}
    assert severities("y", data__evaluation__limit=1) == {"output": "error"}


def test_indices_are_judged_by_their_scores(giving):
    report = giving("y, y.topk(9)[1]")
    assert "quantization-error" not in fired(report)
    assert report.quality[1].float_to_quantized_db == pytest.approx(report.quality[0].float_to_quantized_db, abs=1)
    assert (report.quality[1].is_choice, report.quality[1].float_to_shipped_db) == (True, None)
    assert "chosen from" in finding(giving(f"({LOST}).argmax(1)", "ethos-u55-128"), "quantization-error").message


def test_raw_pixels_are_a_fault_only_for_a_model_that_takes_others(giving):
    for name in ("calibration", "evaluation"):
        edit_samples(name, image=lambda image: (image * 255).round().astype(np.uint8))
    assert "seems to take 0-1" in finding(giving(), "calibration-data").message
    assert "calibration-data" not in fired(giving(given="x / 255"))


def test_strict_needs_a_program_that_has_run(digits, cli):
    result = cli("build", digits, "--strict", "--set", "verify=off")
    assert (result.status, "`verify: off`" in result.err) == (2, True)


def test_choices_with_state_writes_and_a_branch_are_no_false_alarm(build):
    report = build("miscompiled:counted_choice", "portable")
    assert (report.findings, status(report, "lowering-mismatch")) == ([], "passed")
