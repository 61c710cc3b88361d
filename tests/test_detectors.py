"""A detector is built and verified with its last steps, and a fault in those is found."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torchvision.ops import box_iou

import qpipe
from qpipe import StageError
from tests.standalone.support import M0, M4, M55, standalone
from tests.support import ZOO, finding, fired, run, status, zoo

pytestmark = pytest.mark.slow

U55 = "ethos-u55-128"
PLANTED = """
from qpipe.fixes import Fix

class Planted(Fix):
    name, point = "planted", "{point}"

    def apply(self, module, context):
        (nms,) = (node for node in module.graph.nodes if "qpipe.nms" in str(node.target) or "qpipe_nms" in node.name)
        nms.update_arg({argument}, {value})
"""


def detector(last_steps="thresholded", target=None, until=(), **keys):
    def data(count, seed):
        return {"source": f"{ZOO}/detectors.py:scenes", "args": {"model": None, "count": count, "seed": seed}}

    model = {"source": f"{ZOO}/detectors.py:yolo", "args": {"last_steps": last_steps}, "until": list(until)}
    spec = {"model": model | {"hermetic": True}, "data": {"calibration": data(32, 1), "evaluation": data(8, 2)}}
    Path("model.yaml").write_text(yaml.safe_dump({"qpipe": 1, **spec, "target": target or standalone(M4), **keys}))
    return qpipe.build("model.yaml")


@pytest.mark.parametrize(
    ("last_steps", "target"),
    [
        ("thresholded", standalone(M4)),
        ("thresholded", standalone(U55)),
        ("padded", standalone(M0)),
        ("written", standalone(M4)),
        ("every_class", standalone(M55)),
        ("best", standalone(M4)),
        ("best", M55),
        ("best", U55),
    ],
    ids=str,
)
def test_the_last_steps_pass_and_are_judged(last_steps, target):
    report = detector(last_steps, target)
    assert not report.findings and status(report, "lowering-mismatch") == "passed"
    assert report.metrics["recall"] > 0.9


def test_the_program_finds_the_boxes_of_the_module_itself():
    report, (module, _) = detector(), zoo("detectors").yolo()
    assert [x.name for x in report.outputs] == ["boxes", "scores", "labels", "count"]
    pictures = [x for (x,) in zoo("detectors").scenes(None, 16, 3)]
    clear = []
    for picture, boxes, scores, labels, (count,) in zip(pictures, *run(report, [np.stack(pictures)]), strict=True):
        assert not (boxes[count:].any() or scores[count:].any()) and scores[:count].min() > 0.3
        wanted = module(picture)
        # Of two boxes that tie, either may suppress the other.
        is_near = box_iou(wanted["boxes"], torch.tensor(boxes)) > 0.25
        is_found = (is_near & (wanted["labels"][:, None] == torch.tensor(labels))).any(1)
        clear += is_found[wanted["scores"] > 0.7].tolist()
    assert all(clear) and len(clear) > 32


@pytest.mark.parametrize(
    ("point", "argument", "value", "check", "words"),
    [
        ("edge", 2, 0.9, "lowering-mismatch", "keeping two boxes that overlap"),
        ("edge", 2, 0.0, "lowering-mismatch", "losing the box"),
        ("final", 2, 0.0, "quantization-error", "detections wrong"),
    ],
)
def test_a_planted_fault_in_nms_fails(point, argument, value, check, words):
    Path("fault.py").write_text(PLANTED.format(point=point, argument=argument, value=value))
    report = detector(fixes={"enable": ["fault.py:Planted"]}, quantizer="a8w8")
    assert check in fired(report, "error") and words in finding(report, check).message


def test_executorch_names_the_line_of_nms_and_where_to_end():
    with pytest.raises(StageError, match="no kernel for non-maximum suppression") as raised:
        detector(target=M55)
    line = (ZOO / "detectors.py").read_text().splitlines()[raised.value.location.line - 1]
    assert "batched_nms(" in line and "until: [head]" in raised.value.hint
    report = detector(target=M55, until=["head"])
    assert not report.findings and [(x.name, x.shape) for x in report.outputs] == [("head", [1, 6, 80])]


def test_coordinates_and_scores_need_the_repair():
    repaired, plain = (detector(quantizer="a8w8", fixes={"disable": off}) for off in ([], ["detection-tail"]))
    assert "cpu-fallback" in fired(plain) and repaired.metrics["sqnr_db"] > plain.metrics["sqnr_db"] + 3
