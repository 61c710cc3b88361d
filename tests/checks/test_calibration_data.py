"""Too few samples, samples that were not normalised, and two sets that were read in different ways."""

import pytest

from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, Reading
from qpipe.spec.sections import Preprocess
from tests.checks.stored import Stored
from tests.support import zoo_spec

DATA = zoo_spec("cases:plain_cnn", "ethos-u55-128")["data"]
ALONE = {"calibration": DATA["calibration"]}


def findings(stored):
    return [f"{x.severity}: {x.message}" for x in stored.verdict().findings if x.check == "calibration-data"]


@pytest.mark.parametrize(
    ("data", "calibration", "evaluation", "is_reported"),
    [
        (ALONE, {"count": 3}, {}, True),
        (ALONE, {"count": 200, "distinct": 4}, {}, True),
        (ALONE | {"evaluation": DATA["calibration"]}, {"count": 3}, {}, True),
        (DATA, {"count": 3}, {"count": 2}, True),
        (DATA, {"count": 3}, {}, False),
        (ALONE, {"count": 16}, {}, False),
    ],
)
def test_a_few_samples_need_others_to_vouch_for_them(data, calibration, evaluation, is_reported):
    stored = Stored("npu", data=data).change(CalibrationFacts, **calibration).change(EvaluationFacts, **evaluation)
    assert ["different samples" in x for x in findings(stored)] == [True] * is_reported


def spanning(stored, low, high):
    for kind in (CalibrationFacts, EvaluationFacts):
        (spread,) = stored.evidence[kind].inputs
        stored.change(kind, inputs=[spread.model_copy(update={"low": low, "high": high})])
    return findings(stored)


@pytest.mark.parametrize(
    ("mean", "std", "span", "severity"),
    [
        (0.5, 0.5, (0, 1), "warning"),
        (0.13, 0.31, (0, 1), "warning"),
        (0.45, 0.225, (-1, 1), "warning"),
        (0.45, 0.225, (0, 255), "error"),
        (0.45, 0.225, (-2, 2.4), None),
        (0, 1, (0, 1), None),
    ],
)
def test_samples_have_to_be_normalised_as_the_interface_says(mean, std, span, severity):
    stored = Stored("npu", interface={"inputs": {"input_1": {"mean": mean, "std": std}}})
    assert [x.partition(":")[0] for x in spanning(stored, *span) if "pixels" in x] == [severity] * bool(severity)


def test_or_as_a_pretrained_model_does():
    stored = Stored("npu").change(ExportFacts, preprocess=Preprocess(mean=[0.48, 0.45, 0.4], std=[0.22]))
    assert "stands for the pixels 102 to 178" in spanning(stored, 0, 1)[0]
    assert not spanning(stored, -2.1, 2.6)


@pytest.mark.parametrize(
    ("first", "second", "is_reported"),
    [
        ("left right", "RIGHT left", True),
        ("x y temperature", "y x celsius", True),
        ("400 410", "410 400", True),
        ("x y", "u v", False),
        ("0 1 2", "1 2 3", False),
        ("x y", "X Y", False),
    ],
)
def test_both_sets_have_their_columns_in_one_order(first, second, is_reported):
    stored = Stored("npu").change(CalibrationFacts, reading=Reading(columns=first.split()))
    stored.change(EvaluationFacts, reading=Reading(columns=second.split()))
    assert [x.startswith("error: the calibration data has [") for x in findings(stored)] == [True] * is_reported
