"""Checks the order in which calls get 16 bits, on made-up graphs."""

import itertools
import random

import pytest

from qpipe.worker.analysis.widening import NarrowOperand, WideningStep, corrected, order


def read_by(reader, noise, maker=None, conversion=2):
    needs = (maker,) if maker else ()
    return NarrowOperand(needs, {(*needs, reader): noise}, (reader,), conversion)


def calls(steps):
    return [sorted(step.calls) for step in steps]


def test_the_most_noise_for_the_work_comes_first():
    operands = [read_by("large", 10), read_by("small", 2), read_by("quiet", 0)]
    assert calls(order(operands, {"large": 100, "small": 1, "quiet": 1})) == [["small"], ["large"]]


def test_a_table_is_widened_with_its_reader():
    assert calls(order([read_by("layer", 1, "table")], {"layer": 5, "table": 1})) == [["layer", "table"]]


@pytest.mark.parametrize(("conversion", "first"), [(1, ["table"]), (9, ["layer", "table"])])
def test_no_step_ends_in_a_conversion_that_costs_more_than_going_on(conversion, first):
    operands = [read_by("table", 100), read_by("layer", 1, "table", conversion)]
    assert calls(order(operands, {"table": 1, "layer": 5}))[0] == first


@pytest.mark.parametrize("seed", range(10))
def test_each_step_costs_more_and_removes_what_it_says(seed):
    draw, names = random.Random(seed), [f"call_{at}" for at in range(12)]
    work = {name: draw.uniform(1, 9) for name in names}
    operands = [
        read_by(reader, draw.lognormvariate(0, 2), draw.choice([maker, None]), draw.uniform(0, 9))
        for maker, reader in itertools.pairwise(names)
    ]
    wide, cost = set(), 0
    for step in order(operands, work):
        before, wide = sum(x.noise(wide) for x in operands), wide | {*step.calls}
        assert before - sum(x.noise(wide) for x in operands) == pytest.approx(step.noise)
        assert cost < (cost := sum(map(work.get, wide)) + sum(x.work(wide) for x in operands))
    assert not any(x.noise(wide) for x in operands)


def test_measurements_correct_the_noise_that_each_step_removes():
    steps = [WideningStep([at], 0.1 / 2**at, at) for at in range(16)]

    def thrice(counts):
        return [3 * sum(step.noise for step in steps[count:]) for count in counts]

    assert [x.noise for x in corrected(steps, thrice)] == pytest.approx([3 * x.noise for x in steps])
    assert all(x.noise >= 0 for x in corrected(steps, lambda counts: [1e-3 * (1 + x % 3) for x in counts]))
    assert corrected([], thrice) == []
