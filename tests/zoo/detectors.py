"""Detectors with their last steps, as people write them. Each finds bright squares of two colours without training."""

import torch
import torch.nn.functional as F
from cases import Net
from torch import nn
from torchvision.ops import batched_nms, box_convert, nms

SIDE, BINS, STRIDES = 32, 4, (4, 8)


def scenes(model, count, seed, args=None):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        picture = torch.rand(1, 3, SIDE, SIDE, generator=generator) * 0.2
        for colour, y, x, brightness in torch.rand(3, 4, generator=generator).tolist():
            top, left = int(y * (SIDE - 8)), int(x * (SIDE - 8))
            picture[0, int(colour * 2), top : top + 8, left : left + 8] = 0.6 + 0.4 * brightness
        yield (picture,)


class Head(nn.Module):
    """Like YOLOv8's: a distribution for the distance to each side, and a score for each class, at two strides."""

    def __init__(self):
        super().__init__()
        self.box = nn.ModuleList(nn.Conv2d(8, 4 * BINS, 3, padding=1) for _ in STRIDES)
        self.cls = nn.ModuleList(nn.Conv2d(8, 2, 3, padding=1) for _ in STRIDES)
        self.dfl = nn.Conv2d(BINS, 1, 1, bias=False)
        self.dfl.weight.data = torch.arange(float(BINS)).view(1, BINS, 1, 1)
        for layer, gain in zip(self.cls, (12, 8), strict=True):
            layer.weight.data *= 0.2
            layer.weight.data[[0, 1], [0, 1], 1, 1], layer.bias.data[:] = gain, -5

    def forward(self, levels):
        both = [
            torch.cat([box(x), cls(x)], 1).flatten(2) for x, box, cls in zip(levels, self.box, self.cls, strict=True)
        ]
        box, cls = torch.cat(both, 2).split([4 * BINS, 2], 1)
        distances = self.dfl(box.view(1, 4, BINS, -1).transpose(2, 1).softmax(1)).view(1, 4, -1)
        centres, strides = [], []
        for x, stride in zip(levels, STRIDES, strict=True):
            rows, columns = torch.meshgrid(*(torch.arange(size) + 0.5 for size in x.shape[2:]), indexing="ij")
            centres.append(torch.stack([columns, rows]).view(2, -1))
            strides.append(torch.full([1, rows.numel()], float(stride)))
        before, after = distances.chunk(2, 1)
        low, high = torch.cat(centres, 1) - before, torch.cat(centres, 1) + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * torch.cat(strides, 1), cls.sigmoid()], 1)


def _detector(last_steps):
    torch.manual_seed(0)
    stages = nn.ModuleList([nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2)])
    for stage in stages:
        stage.weight.data[:2], stage.bias.data[:2] = 0, 0
        stage.weight.data[[0, 1], [0, 1]] = 1 / stage.weight[0, 0].numel()

    def forward(s, x):
        fine = s.stages[0](x).relu()
        return last_steps(s.head([fine, s.stages[1](fine).relu()]))

    return Net(forward, stages=stages, head=Head()), next(scenes(None, 1, 0))


def _candidates(y):
    boxes, scores = y[0].T.split([4, 2], 1)
    return box_convert(boxes, "cxcywh", "xyxy"), *scores.max(1)


def _thresholded(y):
    boxes, scores, labels = _candidates(y)
    is_kept = scores > 0.3
    boxes, scores, labels = boxes[is_kept], scores[is_kept], labels[is_kept]
    kept = batched_nms(boxes, scores, labels, 0.3)[:10]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def _one_table(y):
    """Thresholds whole rows, and keeps the classes apart by offsets."""
    x = y[0].T
    x = x[x[:, 4:].amax(1) > 0.3]
    scores, labels = x[:, 4:].max(1, keepdim=True)
    x = torch.cat([box_convert(x[:, :4], "cxcywh", "xyxy"), scores, labels.float()], 1)
    x = x[x[:, 4].argsort(descending=True)[:30]]
    return x[nms(x[:, :4] + x[:, 5:] * 1000, x[:, 4], 0.3)[:10]]


def _padded(y):
    table = _one_table(y)
    return F.pad(table, (0, 0, 0, 12 - table.shape[0]))[None]


def _written(y):
    boxes, scores, _ = _candidates(y)
    kept, table = nms(boxes, scores, 0.3)[:8], torch.zeros(8, 5)
    table[: kept.shape[0]] = torch.cat([boxes[kept], scores[kept, None]], 1)
    return table


def _every_class(y):
    """Like torchvision's detectors: the best of each class by itself, and then all together."""
    boxes, parts = box_convert(y[0, :4].T, "cxcywh", "xyxy").clamp(0, SIDE), []
    for label, scores in enumerate(y[0, 4:]):
        (places,) = torch.where(scores > 0.3)
        best, order = scores[places].topk(torch.sym_min(20, places.numel()))
        parts.append((boxes[places[order]], best, torch.full_like(best, label, dtype=torch.int64)))
    boxes, scores, labels = map(torch.cat, zip(*parts, strict=True))
    kept = batched_nms(boxes, scores, labels, 0.3)[:10]
    return boxes[kept], scores[kept], labels[kept]


def _best(y):
    """Has no suppression, so all its sizes are fixed."""
    scores, places = y[:, 4:].flatten(1).topk(12)
    anchors = (places % y.shape[2])[..., None].expand(-1, -1, 4)
    return y[:, :4].mT.gather(1, anchors), scores, places // y.shape[2]


LAST_STEPS = {x.__name__[1:]: x for x in (_thresholded, _one_table, _padded, _written, _every_class, _best)}


def yolo(last_steps="thresholded"):
    return _detector(LAST_STEPS[last_steps])
