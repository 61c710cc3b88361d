"""A detector in the style of YOLOv8, with its decoding and its non-maximum suppression."""

import torch
from torch import nn
from torchvision.ops import batched_nms

STRIDE, CELLS, BINS = 8, 6, 4


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(block(3, 8, 2), block(8, 16, 2), block(16, 24, 2), block(24, 24, 1))
        self.box, self.cls = nn.Conv2d(24, 4 * BINS, 1), nn.Conv2d(24, 2, 1)
        centres = torch.arange(CELLS) + 0.5
        self.register_buffer("anchors", torch.cartesian_prod(centres, centres).flip(1), persistent=False)
        self.register_buffer("steps", torch.arange(float(BINS)), persistent=False)

    def candidates(self, picture: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each cell gives a distribution for its distance to each side of a box, and a logit for each class."""
        features = self.backbone(picture)
        sides, logits = (head(features).flatten(2).mT for head in (self.box, self.cls))
        before, after = (sides.unflatten(2, (4, BINS)).softmax(3) @ self.steps).chunk(2, 2)
        return torch.cat([self.anchors - before, self.anchors + after], 2) * STRIDE, logits

    def forward(self, picture: torch.Tensor) -> dict[str, torch.Tensor]:
        boxes, logits = self.candidates(picture)
        scores, labels = logits[0].sigmoid().max(1)
        is_likely = scores > 0.5
        boxes, scores, labels = boxes[0][is_likely], scores[is_likely], labels[is_likely]
        kept = batched_nms(boxes, scores, labels, 0.4)[:8]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept].int()}
