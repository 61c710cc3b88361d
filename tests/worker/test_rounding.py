"""Telling a fault from rounding, on a graph of one Q and one DQ."""

from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from qpipe.worker.analysis import rounding, scoring, ties
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager

STEP = 1 / 16
SHAPE = (1, 4, 6, 6)


def quantized(x):
    operators, encoding = torch.ops.quantized_decomposed, (STEP, 0, -128, 127, torch.int8)
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *encoding), *encoding)


def compared(program, samples, graph=quantized):
    """The worst deviation of a program, which is a function of a sample's number and of the right result."""
    import torch.ao.quantization.fx._decomposed  # noqa: F401 (registers Q and DQ)

    module, inputs = make_fx(graph)(samples[0]), Series.write(Path("inputs"), ([x] for x in samples))
    right = Series.write(Path("quantized"), eager.run(module, inputs))
    ties.record(module, rounding.record(module, inputs, Path()), inputs, Path())
    actual = Series.write(Path("actual"), ([program(index, result.clone())] for index, (result,) in enumerate(right)))
    judge = rounding if right[0][0].is_floating_point() else ties
    return judge.worst_deviation(Path(), actual, 0, range(len(samples)))


def judged(*arguments):
    return compared(*arguments)[0]


def drawn(count=8):
    return list(torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(0)))


def shifted(steps, where=..., sample=None):
    def program(index, result):
        if sample in (None, index):
            result[where] += steps * STEP
        return result

    return program


def test_the_graph_itself_is_not_off():
    assert judged(shifted(0), drawn()).steps == 0


def test_ties_may_all_fall_the_other_way():
    halves = [((x / STEP).round() * 2 + 0.5) * STEP for x in drawn()]  # the graph rounds each down, to the even code
    worst = judged(shifted(1), halves)
    assert 1 == worst.steps < worst.rounding


@pytest.mark.parametrize(
    ("program", "where"),
    [
        (shifted(1), "on average"),
        (shifted(1, (0, 2)), "on average at index 2 of axis 1"),
        (shifted(1, (..., 5)), "on average at index 5 of axis 3"),
        (shifted(1, sample=3), "on average in sample 3"),
        (shifted(9, (0, 1, 2, 3), sample=4), "at [0, 1, 2, 3] in sample 4"),
        (shifted(float("nan"), (0, 0, 0, 0), sample=0), "at [0, 0, 0, 0] in sample 0"),
    ],
    ids=["everywhere", "channel", "column", "sample", "element", "nan"],
)
def test_a_small_fault_is_found_and_placed(program, where):
    worst = judged(program, drawn())
    assert (worst.steps > worst.rounding, worst.where) == (True, where)


def test_one_element_may_be_a_step_off():
    worst = judged(shifted(1, (0, 1, 2, 3), sample=4), drawn())
    assert 0 < worst.steps < worst.rounding


@pytest.mark.parametrize("sample", [0, 150, 299])
@pytest.mark.parametrize(
    ("steps", "part", "where"), [(1, ..., "on average in sample {}"), (9, (0, 1, 2, 3), "at [0, 1, 2, 3] in sample {}")]
)
def test_a_small_fault_is_found_wherever_its_sample_stands(sample, steps, part, where):
    worst = judged(shifted(steps, part, sample), drawn(300))
    assert (worst.steps > worst.rounding, worst.where) == (True, where.format(sample))


def test_the_order_of_the_samples_does_not_change_the_allowance(tmp_path, monkeypatch):
    allowances = []
    for step in (1, -1):
        (tmp_path / str(step)).mkdir()
        monkeypatch.chdir(tmp_path / str(step))
        allowances.append(compared(shifted(0), drawn(60)[::step])[1])
    assert allowances[0] == pytest.approx(allowances[1], rel=1e-9)


def test_an_offset_does_not_hide_a_fault_in_a_float_result():
    worst = judged(shifted(100), drawn(), lambda x: x * 40 + 101325)
    assert worst.steps > worst.rounding


def test_a_graph_that_amplifies_its_rounding_allows_more():
    def amplifying(x):
        return quantized(quantized(x) * 8)

    halves = [((x / STEP / 8).round() + 0.5) * STEP for x in drawn()]
    worst = judged(shifted(6), halves, amplifying)
    assert 6 == worst.steps < worst.rounding


def test_the_allowance_is_given_as_a_share_of_the_output():
    assert compared(shifted(0), [x * 0.02 for x in drawn()])[1] > 0.25


CHOICES = {
    "mask": lambda x: x > 0.3,
    "class": lambda x: x.argmax(1),
    "indices": lambda x: x.topk(3)[1],
    "count": lambda x: (x > 0.3).sum(),
    "bytes": lambda x: (x.clamp(0, 2) * 20).to(torch.uint8),
}


@pytest.mark.parametrize("kind", CHOICES)
def test_a_choice_of_nothing_but_zeros_is_wrong(kind):
    worst = judged(lambda _, result: torch.zeros_like(result), drawn(), lambda x: CHOICES[kind](quantized(x)))
    assert worst.steps > worst.rounding


@pytest.mark.parametrize("kind", CHOICES)
def test_a_choice_may_follow_scores_that_are_a_step_off(kind):
    samples, generator = drawn(40), torch.Generator().manual_seed(1)
    moved = [quantized(x) + STEP * torch.randint(-1, 2, SHAPE, generator=generator) for x in samples]
    assert any((CHOICES[kind](quantized(x)) != CHOICES[kind](y)).any() for x, y in zip(samples, moved, strict=True))
    worst, left_open = compared(lambda at, _: CHOICES[kind](moved[at]), samples, lambda x: CHOICES[kind](quantized(x)))
    assert worst.steps <= worst.rounding
    assert (left_open > 0.9) == (kind == "count"), "all its near ties add up, to more than it varies by"


@pytest.mark.parametrize("kind", ["mask", "class", "bytes"])
def test_scores_that_are_all_near_a_tie_leave_a_choice_open(kind):
    samples = [0.3 + x * STEP for x in drawn()]
    assert compared(lambda _, result: result, samples, lambda x: CHOICES[kind](quantized(x)))[1] > 0.9


def test_one_wrong_element_of_a_mask_is_found_in_a_late_sample():
    samples, late = drawn(50), 49
    samples[late][0, 1, 2, 3] = 1

    def program(index, mask):
        mask[0, 1, 2, 3] &= index != late
        return mask

    assert judged(program, samples, lambda x: quantized(x) > 0).where == f"at [0, 1, 2, 3] in sample {late}"


def test_a_nan_in_both_is_not_exact():
    nan = [[torch.tensor([1, torch.nan])]]
    assert scoring.sqnr_per_output(nan, nan) == [-scoring.EXACT_DB]
    assert scoring.rewrite_sqnr(nan, nan) == [scoring.EXACT_DB]
