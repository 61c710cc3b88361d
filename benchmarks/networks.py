"""The networks that the benchmarks build, and pictures to feed them.

The small ViT and those that `pretrained` loads have trained weights. The others get batch-norm statistics from the
pictures, without which a fresh network's activations vanish.
"""

import functools
import random
from pathlib import Path
from pydoc_data.topics import topics

import timm
import torch
import torchvision
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torchvision.transforms import v2

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PHOTOS = Path(__file__).parent.parent / "recipes" / "resnet18" / "photos"


def pictures(size, count, seed):
    """Random crops of real photographs, normalized as for ImageNet."""
    torch.manual_seed(seed)
    photos = [Image.open(file).convert("RGB") for file in sorted(PHOTOS.glob("*.jpg"))]
    steps = v2.Compose(
        [
            v2.RandomResizedCrop(size, (0.3, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    for index in range(count):
        yield steps(photos[index % len(photos)]).as_subclass(torch.Tensor)[None]


def settled(make):
    @functools.wraps(make)
    def network(size):
        torch.manual_seed(0)
        module, batch = make(), torch.cat(list(pictures(size, 32, seed=0)))
        for norm in module.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = None
                # Noise grows through every layer of an untrained network. With biases, its ReLUs pass more signal.
                nn.init.constant_(norm.weight, 0.5)
                nn.init.constant_(norm.bias, 1.0)
        with torch.no_grad():
            module.train()(batch)
        return module.eval(), (batch[:1],)

    del network.__wrapped__  # its signature is its own
    return network


@settled
def mobilenet_v2():
    return torchvision.models.mobilenet_v2()


@settled
def mobilenet_v3_small():
    return torchvision.models.mobilenet_v3_small()


def pretrained(name):
    return lambda size: (timm.create_model(name, pretrained=True).eval(), (next(pictures(size, 1, seed=0)),))


resnet18 = pretrained("resnet18.a1_in1k")
mobilenet_v3 = pretrained("mobilenetv3_small_100.lamb_in1k")
efficientnet_b0 = pretrained("efficientnet_b0.ra_in1k")
convnext_atto = pretrained("convnext_atto.d2_in1k")
deit_tiny = pretrained("deit_tiny_patch16_224.fb_in1k")


class UNet(nn.Module):
    """Two levels down, one of them undone by a transposed convolution and one by upsampling."""

    def __init__(self):
        super().__init__()

        def double(inputs, outputs):
            first = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
            return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding="same"), nn.ReLU())

        self.down = nn.ModuleList([double(3, 8), double(8, 16), double(16, 32)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.Upsample(scale_factor=2)])
        self.merge = nn.ModuleList([double(32, 16), double(24, 8)])
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        skips = [x := self.down[0](x), x := self.down[1](nn.functional.max_pool2d(x, 2))]
        x = self.down[2](nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


unet = settled(UNet)


@settled
def densenet_block():
    return torchvision.models.DenseNet(growth_rate=8, block_config=(4,), num_init_features=16, num_classes=10)


@settled
def mobilevit_xxs():
    return timm.create_model("mobilevit_xxs")


@settled
def small_swin():
    return timm.models.SwinTransformer(
        128, window_size=8, embed_dim=32, depths=(2, 2), num_heads=(2, 4), num_classes=10
    )


def _digits():
    digits = load_digits()
    return torch.tensor(digits.images / 8 - 1, dtype=torch.float32)[:, None], torch.tensor(digits.target)


def digits(size, count, seed):
    images, _ = _digits()
    return images[torch.randperm(len(images), generator=torch.manual_seed(seed))[:count]]


def small_vit(size):
    """Trained briefly on handwritten digits. Untrained, its class token is too faint for 8 bits, and it is refused."""
    torch.manual_seed(0)
    shape = {"img_size": size, "patch_size": 2, "in_chans": 1, "embed_dim": 48, "depth": 2, "num_heads": 3}
    module, (images, labels) = timm.models.VisionTransformer(num_classes=10, **shape), _digits()
    optimizer = torch.optim.AdamW(module.parameters(), lr=2e-3)
    for _ in range(600):
        batch = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
        optimizer.step()
    return module.eval(), (images[:1],)


class Tokens(nn.Module):
    """An encoder's last hidden state, for a text with no padding."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids):
        return self.encoder(ids).last_hidden_state


def minilm(size):
    from transformers import AutoModel

    return Tokens(AutoModel.from_pretrained(MINILM, attn_implementation="eager")).eval(), (next(sentences(size, 1, 0)),)


def sentences(size, count, seed):
    """The first tokens of sentences from Python's own manual. No sentence comes for two seeds."""
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(MINILM), " ".join(" ".join(topics.values()).split())
    long_enough = [x for x in dict.fromkeys(text.split(". ")) if len(x.split()) >= size]
    for sentence in random.Random(seed).sample(long_enough[seed % 2 :: 2], count):
        yield tokenizer(sentence, truncation=True, max_length=size, return_tensors="pt").input_ids


def stack(size):
    """So many residual layers."""

    class Residual(nn.Conv2d):
        def forward(self, x):
            return x + 0.2 * super().forward(x).relu()

    torch.manual_seed(0)
    return nn.Sequential(*(Residual(16, 16, 3, padding=1) for _ in range(size))).eval(), (next(noise(size, 1, 0)),)


def noise(size, count, seed):
    return iter(torch.randn(count, 1, 16, 16, 16, generator=torch.manual_seed(seed)))
