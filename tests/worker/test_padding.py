"""A size that depends on the data becomes a greatest size and a count."""

from pathlib import Path

import pytest
import torch
import torchvision

from qpipe.errors import StageError
from qpipe.worker.ir import detection, graphs, sizes
from tests.worker.exporting import exported, fresh

TOP = "from torchvision.ops import nms, batched_nms, remove_small_boxes\nimport torch.nn.functional as F"
START = "b, s, c = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].abs() * 4], 1), x[:, 4], (x[:, 5] > 0).long()\nm = s > 0\n"
FORMS = [
    "return x[m], s[s > 0] * 2, x.T[:, m], x[x > 1]",
    "return torch.where(m)[0], (x > 1).nonzero(), torch.masked_select(s, m), x[m.nonzero().squeeze(1)]",
    "return nms(b, s, 0.2), batched_nms(b, s, c, 0.1)[:5]",
    "k = nms(b[m], s[m], 0.2)\nreturn k, k + 1, b[m][k], torch.where(m)[0][k], k.shape[0] * torch.ones(1)",
    "y = x[m]\ny = y[y[:, 0] < 0.5]\nreturn y[:4], y[:, 1:3].sum(1), y.max(1)[1], torch.where(y[:, 1] > 0)[0]",
    "y = s[m]\nreturn *y.sort(descending=True), y.argsort(), *y.topk(torch.sym_min(3, y.numel()))",
    "i, j = torch.where(x[:, :3] > 0.5)\nreturn torch.cat([b[i], x[i, j, None], j[:, None].float()], 1)",
    "return torch.cat([x[m], x[c == 0], x[:2]]), torch.stack([s[m], x[m, 0]], 1), x[m].reshape(-1, 2, 3)",
    "y = x[m][:6]\nn = y.shape[0]\nreturn F.pad(y, (0, 0, 0, 8 - n), value=-1), torch.cat([y, y.new_zeros(6 - n, 6)])",
    "y, out = x[m][:6], torch.ones(7, 6)\nout[: y.shape[0]] = y\nreturn out, x[m].sum(0), (x[m] > 0).any()",
    "y = b[m]\ny[:, :2] -= 1\ny[:, 2].clamp_(0, 1)\nreturn y[remove_small_boxes(y, 1.0)], torch.arange(y.shape[0])",
    "n = m.sum().item()\ntorch._check(n >= 0)\ntorch._check(n <= 20)\nreturn s.sort(descending=True)[0][:n]",
]


def graph_of(body):
    return exported("", START + body, TOP, model={"inputs": [{"shape": [20, 6]}]})


@pytest.mark.parametrize("body", FORMS)
def test_outputs_are_the_modules_and_then_zeros(body):
    facts, graph = graph_of(body)
    assert all(sizes.is_fixed(graphs.value(node)) for node in graph.graph.nodes) and min(facts.sqnr_db) > 120
    generator = torch.Generator().manual_seed(0)
    for shift in (0, 0, 0, 1, -9, 9):
        x = torch.randn(20, 6, generator=generator) + shift
        wanted, got = (torch.utils._pytree.tree_leaves(function(x)) for function in (fresh(), graph))
        for exact, padded in zip(wanted, got, strict=False):
            filled = torch.zeros_like(padded)
            filled[tuple(map(slice, exact.shape))] = exact
            torch.testing.assert_close(padded, filled)
        assert {int(count) for count in got[len(wanted) :]} <= {size for exact in wanted for size in exact.shape}


def test_outputs_with_the_same_rows_share_a_count():
    facts, _ = graph_of("k = nms(b[m], s[m], 0.5)[:7]\nreturn dict(boxes=b[m][k], scores=s[m][k], rest=s[~m])")
    ports = [(x.name, x.shape, x.dtype) for x in facts.outputs]
    assert ports[:2] == [("boxes", [7, 4], "float32"), ("scores", [7], "float32")]
    assert ports[3:] == [("count", [1], "int32"), ("count_2", [1], "int32")]
    assert [(x.outputs, x.count) for x in facts.detections] == [([0, 1], 3)]


@pytest.mark.parametrize(
    "result", ["x[m].cumsum(0)", "x[m].flip(0)", "x[m].flatten()", "x[m].mean(0)", "x[m][1:]", "c.unique()"]
)
def test_what_mixes_the_rows_is_refused_at_its_line(result):
    with pytest.raises(StageError, match="on a size that depends on the data") as raised:
        graph_of(f"return {result}")
    assert result in Path("net.py").read_text().splitlines()[raised.value.location.line - 1]


@pytest.mark.parametrize("seed", range(4))
def test_the_reference_suppresses_as_torchvision_does(seed):
    torch.manual_seed(seed)
    corners, scores, classes = torch.randint(6, (60, 2)), torch.randint(9, (60,)) / 9, torch.randint(2, (60,))
    boxes = torch.cat([corners, corners + torch.randint(5, (60, 2))], 1).float()  # with many exact ties
    for own, wanted in (
        (None, torchvision.ops.nms(boxes, scores, 1 / 3)),
        (classes, torchvision.ops.batched_nms(boxes, scores, classes, 1 / 3)),
    ):
        kept = detection.nms(boxes, scores, 1 / 3, 60, None, own)
        assert kept[kept >= 0].tolist() == wanted.tolist()
