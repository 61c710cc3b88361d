"""Each pass on a PyTorch graph has a golden graph in `__snapshots__/`, which `--snapshot-update` rewrites.

The other tests in this folder record one for the models that they rewrite anyway. The cases here cover the rest.
"""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qpipe.fixes.catalog import catalog
from qpipe.worker.ir import detection, spectra
from tests.passes.support import M55, U55, layer, model, rewritten
from tests.support import zoo

decomposed = torch.ops.quantized_decomposed
GRID = torch.tensor([[[[-1, 0.5], [0, 0]]]])


def test_no_pass_lacks_a_golden_graph():
    recorded = "".join(file.read_text() for file in Path(__file__).with_name("__snapshots__").glob("*.ambr"))
    on_pytorch_graphs = {name for name, fix in catalog().items() if fix.point not in ("compiled", "vela", "program")}
    assert set(re.findall(r"// after (\S+)", recorded)) == on_pytorch_graphs - {
        "equalization"
    }  # it changes only weights


def looked_up():
    return model(lambda table, x: table(x.argmax(-1)), nn.Embedding(4, 8), shape=(1, 3, 4))


def from_unsigned(x):
    for encoding in (0.1, 128, 0, 255, torch.uint8), (0.1, 0, -128, 127, torch.int8):
        x = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *encoding), *encoding)
    return x


def remembering():
    def forward(s, x):
        s.last.copy_(y := s.l(torch.cat([s.last, x], 1)))
        return y

    torch.manual_seed(0)
    return zoo("cases").Net(forward, l=nn.Linear(12, 4), last=torch.zeros(1, 4)), (torch.randn(1, 8),)


def linear(function=lambda x: x):
    torch.manual_seed(0)
    return model(lambda part, x: function(part(x)), nn.Linear(4, 2), shape=(1, 4))


def uneven(activation):
    torch.manual_seed(0)
    first, second = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, groups=4)
    first.weight.data[0] *= 100
    second.weight.data[0] /= 100
    return model(lambda a, b, x: b(activation(a(x))), first, second)


def newer_kernels(x):
    return F.avg_pool2d(F.hardtanh(x + x.tanh(), 0.5, 2.0), 2)


def best_boxes(layer, x):
    y = layer(x)
    return detection.candidates(y[:, :4] * 32)[detection.candidates(y[:, 4].sigmoid()).argsort(descending=True)[:2]]


def of_pcm(x):
    encoding = 2**-15, 0, -32768, 32767, torch.int16
    return spectra.rfft(decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *encoding), *encoding))


PCM = {"samples": list(zoo("sounds").sounds("sounds:convolved", 2, 0))}
CASES = {
    "attention": (model(lambda x: F.scaled_dot_product_attention(x, x, x), shape=(1, 3, 4)), U55, {}),
    "batch-pooling": (layer(nn.AvgPool2d(2), (2, 3, 4, 4)), U55, {}),
    "choice-on-codes": (linear(lambda x: (x.argmax(-1), x > 0.25)), M55, {}),
    "clamped-range": (model(lambda x: F.max_pool2d(x + x, 2).relu()), U55, {}),
    "compound-activation": (layer(nn.GLU(1)), M55, {}),
    "compound-operator": (model(lambda x: torch.lerp(x[0], x[1], 0.25), shape=(2, 3)), M55, {}),
    "counter-range": (zoo("counting").positions(), U55, {}),
    "detection-tail": (model(best_boxes, nn.Linear(4, 5), shape=(6, 4)), M55, {}),
    "dft-layer": (zoo("sounds").convolved(), M55, PCM),
    "dynamic-range": (zoo("sounds").log_power(), M55, {}),
    "fourier-transform": (model(spectra.rfft, shape=(1, 64)), M55, {}),
    "spectrogram": (zoo("sounds").convolved(), "standalone", PCM | {"earlier": ["dft-layer", "dynamic-range"]}),
    "spectrogram-of-codes": (model(of_pcm, shape=(1, 8)), "standalone", {"earlier": ["spectrogram"]}),
    "dilated-pooling": (layer(nn.MaxPool1d(2, 2, 1, 2), (1, 2, 7)), U55, {}),
    "dynamic-weight": (model(lambda x: F.conv1d(x, x[:, :, :2]), shape=(1, 2, 4)), U55, {}),
    "embedding-rows": (looked_up(), "xnnpack", {}),
    "embedding-table": (looked_up(), M55, {}),
    "folded-gain": (linear(lambda x: x * 3), U55, {}),
    "fused-conversion": (model(lambda a, x: a(x).tanh(), nn.Linear(4, 2), shape=(1, 4)), U55, {"wide": ["tanh"]}),
    "gated-activation": (uneven(F.hardswish), M55, {"samples": 32}),
    "grid-sample": (model(lambda x: F.grid_sample(x, GRID, align_corners=True), shape=(1, 2, 2, 2)), U55, {}),
    "idle-partition": (model(lambda x: x.view(3, 2), shape=(6,)), U55, {}),
    "indexed-write": (
        model(lambda x: x.index_add(1, torch.tensor([0, 0, 1]), x), shape=(2, 3)),
        M55,
        {"earlier": ["new-tensor"]},
    ),
    "input-grid": (linear(), M55, {"samples": [(x[None],) for x in (torch.arange(-20, 20) / 2).view(-1, 4)]}),
    "input-normalization": (model(lambda conv, x: conv((x - 0.5) / 2), nn.Conv2d(4, 2, 3)), U55, {}),
    "input-offset": (
        model(lambda layer, x: layer((x - 1013) / 5), nn.Linear(4, 2), shape=(1, 4)),
        M55,
        {"samples": [(torch.tensor([[1008.0, 1012, 1015, 1020]]),)]},
    ),
    "integer-mask": (model(lambda x: x * x.argmax(-1, True), shape=(4, 2)), U55, {}),
    "integer-operand": (model(lambda x: x / x.argmax(-1, True), shape=(4, 2)), U55, {}),
    "logarithm-range": (zoo("sounds").log_power(), M55, {"earlier": ["dynamic-range"]}),
    "masked-extreme": (model(lambda x: F.max_pool2d(F.pad(x, (0, 1), value=-torch.inf), 2)), U55, {}),
    "matrix-product": (model(lambda x: x @ x[0], shape=(2, 3, 3)), M55, {}),
    "new-tensor": (model(lambda x: x + x.new_ones(4).cumsum(0), shape=(1, 4)), U55, {}),
    "normalization": (layer(nn.LayerNorm(4), (2, 4)), M55, {}),
    "older-kernels": (model(newer_kernels, shape=(1, 2, 4, 4)), "executorch-1.2", {}),
    "order-statistic": (model(lambda x: x.median(1)[0], shape=(2, 3)), U55, {}),
    "output-scales": (linear(lambda x: x + 1000), U55, {}),
    "pool-indices": (layer(nn.AdaptiveMaxPool1d(2, return_indices=True), (1, 2, 5)), M55, {"earlier": ["pool-values"]}),
    "pool-padding": (layer(nn.AvgPool2d((1, 3), 1, (0, 1)), (1, 3, 1, 6)), M55, {}),
    "pool-values": (layer(nn.MaxPool2d(2, return_indices=True)), U55, {}),
    "quantized-pad": (zoo("faults").padded_product(), "xnnpack", {}),
    "range-margin": (linear(), M55, {"samples": 24}),
    "recurrent-layer": (layer(nn.RNN(2, 3), (2, 1, 2)), M55, {}),
    "reduction": (model(lambda x: x.sum(1), shape=(2, 3, 4)), M55, {}),
    "resize": (layer(nn.Upsample(scale_factor=3), (1, 2, 4, 4)), U55, {}),
    "row-tiling": (layer(nn.Sequential(nn.Conv2d(1, 32, 3), nn.MaxPool2d(4)), (1, 1, 18, 18)), M55, {"most_bands": 2}),
    "sliding-window": (layer(nn.Unfold((1, 2)), (1, 2, 2, 3)), M55, {}),
    "small-factors": (model(lambda x: x * (1 / 384)), U55, {"scheme": "a16w8"}),
    "split-projection": (model(lambda a, x: a(x).mT.chunk(2), nn.Linear(4, 4), shape=(3, 4)), U55, {}),
    "state-range": (remembering(), M55, {"earlier": ["state-read"]}),
    "steady-statistics": (
        model(lambda x: F.layer_norm(F.layer_norm(x, [8]), [8]), shape=(2, 8)),
        M55,
        {"earlier": ["normalization", "pointwise-range"]},
    ),
    "steep-table": (
        model(torch.rsqrt, shape=(1, 2)),
        U55,
        {"scheme": "a16w8", "samples": [(torch.tensor([[1.0, 99]]),)]},
    ),
    "tensor-select": (model(lambda x: torch.where(x[0] > x[1], x[0], 2.0), shape=(2, 3)), U55, {}),
    "tosa-table": (layer(nn.Mish(), (1, 4)), U55, {"earlier": ["pointwise-range"]}),
    "transposed-convolution": (layer(nn.ConvTranspose1d(2, 3, 2, 2), (1, 2, 4)), M55, {}),
    "uneven-pooling": (layer(nn.AdaptiveAvgPool1d(2), (1, 3, 5)), M55, {}),
    "unsigned-codes": (model(from_unsigned, shape=(1, 4)), M55, {}),
    "wide-mean": (model(lambda x: x.mean((2, 3)), shape=(1, 2, 80, 3)), U55, {"scheme": "a16w8"}),
    "volume-layer": (layer(nn.Conv3d(2, 3, 2), (1, 2, 3, 4, 4)), M55, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass(name, snapshot):
    source, target, keys = CASES[name]
    assert rewritten(name, source, target, **keys).golden == snapshot
