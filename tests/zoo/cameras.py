"""Models that take pictures, and pictures for them."""

import torch
from torch import nn

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def normalized(pixels):
    return (pixels / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


class Stem(nn.Module):
    """`takes` is `normalized` values, float `pixels`, or `bytes` with their channels last."""

    def __init__(self, takes, kernel, stride, depth):
        super().__init__()
        self.takes, first = takes, nn.Conv2d(3, 16, kernel, stride, kernel // 2, bias=False)
        later = [nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.ReLU6(), nn.Conv2d(16, 32, 1), nn.ReLU6()]
        self.layers = nn.Sequential(first, nn.BatchNorm2d(16), nn.ReLU6(), *later[:depth])
        self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(STD).view(3, 1, 1))

    def forward(self, image):
        if self.takes == "bytes":
            image = image.permute(0, 3, 1, 2).float()
        return self.layers(image if self.takes == "normalized" else (image / 255 - self.mean) / self.std)


def pictures(takes="normalized", size=16, count=24, seed=1):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (count, 3, size, size), generator=generator)
    forms = {"normalized": normalized(pixels), "pixels": pixels.float(), "bytes": pixels.movedim(1, -1).byte()}
    return forms[takes].contiguous()


def stem(takes="normalized", size=16, kernel=3, stride=2, depth=0):
    torch.manual_seed(0)
    return Stem(takes, kernel, stride, depth).eval(), (pictures(takes, size, 1),)
