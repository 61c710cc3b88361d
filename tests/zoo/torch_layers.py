"""The layers of `torch.nn`, each with an input that suits it. docs/reference/layers.md is made by building them."""

import torch
from layers import trained
from torch import nn

ROW, TOKENS, SIGNAL, PICTURE, VOLUME = (4, 8), (1, 2, 8), (1, 4, 12), (1, 4, 6, 6), (1, 2, 4, 4, 4)

SECTIONS = {
    "Linear layers and convolutions": {
        "Linear(8, 4)": ROW,
        "Bilinear(8, 8, 4)": ROW,
        "Conv1d(4, 4, 3)": SIGNAL,
        "Conv2d(4, 4, 3, groups=2)": PICTURE,
        "Conv3d(2, 4, 3, padding=1)": VOLUME,
        "ConvTranspose1d(4, 4, 5, 3)": SIGNAL,
        "ConvTranspose2d(4, 4, 3, 2, 1, 1)": PICTURE,
        "ConvTranspose3d(2, 2, 2, 2)": VOLUME,
    },
    "Pooling": {
        "MaxPool1d(3)": SIGNAL,
        "MaxPool2d(3, 2, ceil_mode=True)": PICTURE,
        "MaxPool3d(2)": VOLUME,
        "AvgPool1d(3, 2, 1)": SIGNAL,
        "AvgPool2d(3, 2, 1)": PICTURE,
        "AvgPool3d(2)": VOLUME,
        "AdaptiveAvgPool1d(5)": SIGNAL,
        "AdaptiveAvgPool2d(4)": PICTURE,
        "AdaptiveAvgPool3d(1)": VOLUME,
        "AdaptiveMaxPool1d(5)": SIGNAL,
        "AdaptiveMaxPool2d(4)": PICTURE,
        "AdaptiveMaxPool3d(2)": VOLUME,
        "LPPool2d(2, 2)": PICTURE,
    },
    "Normalization": {
        "BatchNorm1d(4)": SIGNAL,
        "BatchNorm2d(4)": PICTURE,
        "BatchNorm3d(2)": VOLUME,
        "GroupNorm(2, 4)": PICTURE,
        "InstanceNorm1d(4)": SIGNAL,
        "InstanceNorm2d(4, affine=True)": PICTURE,
        "LayerNorm(8)": TOKENS,
        "LocalResponseNorm(3, 1.0)": PICTURE,
        "RMSNorm(8)": TOKENS,
    },
    "Sequences": {
        "RNN(8, 4, batch_first=True)": TOKENS,
        "GRU(8, 4, batch_first=True)": TOKENS,
        "LSTM(8, 4, batch_first=True)": TOKENS,
        "RNNCell(8, 4)": ROW,
        "GRUCell(8, 4)": ROW,
        "LSTMCell(8, 4)": ROW,
        "MultiheadAttention(8, 2, batch_first=True)": TOKENS,
        "TransformerEncoderLayer(8, 2, 16, batch_first=True)": TOKENS,
        "Embedding(12, 8)": (1, 12),
        "EmbeddingBag(12, 8)": (3, 4),
    },
    "Activations": dict.fromkeys(
        (
            *("CELU()", "ELU()", "GELU()", "GLU()", "Hardshrink()", "Hardsigmoid()", "Hardswish()", "Hardtanh()"),
            *("LeakyReLU()", "LogSigmoid()", "LogSoftmax(-1)", "Mish()", "PReLU(2)", "ReLU()", "ReLU6()", "RReLU()"),
            *("SELU()", "Sigmoid()", "SiLU()", "Softmax(-1)", "Softmin(-1)", "Softplus()", "Softshrink()"),
            *("Softsign()", "Tanh()", "Tanhshrink()", "Threshold(0.1, 0.0)"),
        ),
        TOKENS,
    ),
    "Resizing and moving": {
        "Upsample(scale_factor=1.5)": PICTURE,
        "Upsample(scale_factor=2, mode='linear')": SIGNAL,
        "Upsample(scale_factor=2, mode='bicubic')": PICTURE,
        "UpsamplingBilinear2d(scale_factor=2)": PICTURE,
        "UpsamplingNearest2d(scale_factor=2)": PICTURE,
        "PixelShuffle(2)": PICTURE,
        "PixelUnshuffle(2)": PICTURE,
        "ChannelShuffle(2)": PICTURE,
        "ZeroPad2d(1)": PICTURE,
        "ConstantPad1d(2, 0.5)": SIGNAL,
        "ReflectionPad2d(2)": PICTURE,
        "ReplicationPad1d(2)": SIGNAL,
        "CircularPad2d(1)": PICTURE,
        "Unfold(2, stride=2)": PICTURE,
    },
}
SHAPES = {text: shape for section in SECTIONS.values() for text, shape in section.items()}
OPERANDS = {nn.Bilinear: 2, nn.MultiheadAttention: 3}


class Several(nn.Module):
    """Layers side by side. Each has a linear layer before it or after it, as a quantized neighbour."""

    def __init__(self, texts):
        super().__init__()
        self.layers = nn.ModuleList(eval(text, vars(nn)) for text in texts)
        for text, layer in zip(texts, self.layers, strict=True):
            if "Norm" in text:
                trained(layer)
        kinds = [(SHAPES[text], "Embedding" in text) for text in texts]
        self.inputs = list(dict.fromkeys(kinds))
        self.reads = list(map(self.inputs.index, kinds))
        self.after = nn.ModuleList(nn.Linear(8, 4) if "Embedding" in text else nn.Identity() for text in texts)
        self.before = nn.ModuleList(
            nn.Identity() if are_indices else nn.Linear(shape[-1], shape[-1]) for shape, are_indices in self.inputs
        )

    def forward(self, *inputs):
        inputs = [before(x) for before, x in zip(self.before, inputs, strict=True)]
        results = (
            layer(*[inputs[at]] * OPERANDS.get(type(layer), 1))
            for layer, at in zip(self.layers, self.reads, strict=True)
        )
        return tuple(after(x[0] if isinstance(x, tuple) else x) for after, x in zip(self.after, results, strict=True))


def several(texts):
    torch.manual_seed(0)
    module = Several(texts).eval()
    return module, tuple(
        torch.arange(12).view(shape) if are_indices else torch.randn(shape) * 2 for shape, are_indices in module.inputs
    )
