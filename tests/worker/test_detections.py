"""Detections are compared as sets. Near ties may fall either way, and nothing else may change."""

import functools
from pathlib import Path

import pytest
import torch

from qpipe.worker.analysis.boxes import RowFormat
from qpipe.worker.analysis.detections import DetectionJudge
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from tests.worker.exporting import exported

BODY = """
x = x[x[:, 4] > 0.3]
return x[batched_nms(x[:, :4], x[:, 4], x[:, 5].round(), 0.5)[:5]] * torch.tensor([2, 2, 2, 2, 1, 0])[None]
"""
CLEAR, RIVAL, BEATEN, FAINT, FAR = range(5)
SCENE = torch.tensor(
    [
        [10, 10, 30, 30, 0.9, 0],
        [12, 10, 32, 30, 0.899, 0],
        [10, 13, 30, 33, 0.6, 0],
        [60, 10, 80, 30, 0.301, 0],
        [50, 50, 90, 90, 0.7, 0],
        *[[0, 0, 9, 9, 0.01, 0]] * 3,
    ]
)


class Nudged:
    """Stands for rounding that moves a coordinate by a tenth of a pixel, and a score by 0.002."""

    def __init__(self, module):
        self.module = module

    def run(self, module, samples):
        return eager.run(module, [(x + torch.tensor([0.1, 0.1, 0.1, 0.1, 0.002, 0]),) for (x,) in samples])


@pytest.fixture
def judged():
    facts, graph = exported("", BODY, "from torchvision.ops import batched_nms", model={"inputs": [{"shape": [8, 6]}]})
    samples = Series.write(Path("samples"), [(SCENE,)])
    results = Series.write(Path("quantized"), eager.run(graph, samples))
    (judge := DetectionJudge(facts.detections[0], results)).record(graph, [Nudged(graph)], samples, Path())

    def of(change):
        outputs = [x.clone() for x in results[0]]
        outputs = change(graph, *outputs) or outputs
        return judge.of_program(Path(), Series.write(Path("shipped"), [outputs]), [0])

    return of


def with_score(row, score, graph, *_):
    (scene := SCENE.clone())[row, 4] = score
    return graph(scene)


@pytest.mark.parametrize(("row", "score"), [(CLEAR, 0.9), (RIVAL, 0.901), (FAINT, 0.299)])
def test_a_near_tie_may_fall_either_way(judged, row, score):
    errors = judged(functools.partial(with_score, row, score))
    assert (errors.detections, errors.certain, errors.faults) == (3, 2, 0)


def test_the_order_does_not_matter(judged):
    assert not judged(lambda _, rows, count: (rows[[2, 0, 1, 3, 4]], count)).faults


def added(_, rows, count):
    rows[3] = SCENE[BEATEN] * torch.tensor([2, 2, 2, 2, 1, 0])
    count += 1


def changed(column, amount, _, rows, count):
    rows[1, column] += amount


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (functools.partial(with_score, FAR, 0), "losing the box [100, 100, 180, 180] of class 0 with the score 0.7"),
        (added, "adding the box [20, 26, 60, 66]"),
        (functools.partial(changed, 5, 1), "losing the box [100"),
        (functools.partial(changed, 4, -0.1), "giving the box [100, 100, 180, 180] of class 0 with the score 0.6 for"),
        (functools.partial(changed, 0, 12), "giving the box [112"),
        (functools.partial(changed, 0, torch.nan), "giving the box [nan"),
    ],
)
def test_anything_else_is_a_fault(judged, change, fault):
    assert judged(change).first_fault.startswith(fault)


@pytest.mark.parametrize(
    ("rows", "width", "expected"),
    [
        ([[1.5, 2, 9, 9, 0.9, 3], [0.5, 1, 4, 5, 0.4, 1]], 6, (0, True, 4, [5, 6])),
        ([[0.5, 0.4, 0.1, 0.2, 7.5], [0.6, 0.7, 0.2, 0.1, -2.5]], 4, (0, False, 4, [5])),
        ([[2, 0.9, 1.5, 2.5, 9.5, 9.5], [0, 0.4, 3.5, 4.5, 11.5, 15.5]], 6, (2, True, 1, [0, 6])),
        ([[1.5, 2, 9, 9], [0.5, 1, 4, 5]], 4, (0, True, None, [4])),
    ],
)
def test_the_columns_are_told_apart_by_their_values(rows, width, expected):
    form = RowFormat.of([torch.nn.functional.pad(torch.tensor(rows).double(), (0, 1))], width)
    assert (form.box.start, form.has_corners, form.score, form.labels) == expected
