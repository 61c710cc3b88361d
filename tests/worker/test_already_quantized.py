"""Lowerings on a model that ExecuTorch's own flow has quantized."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import qpipe
from qpipe.fixes import Context
from qpipe.fixes.catalog import catalog
from qpipe.jobs import Selection
from qpipe.worker import backends
from qpipe.worker.backends.base import Choice, Plan
from qpipe.worker.ir import eager, graphs, origins, rewrite
from qpipe.worker.passes import already_quantized, loading
from qpipe.worker.passes.manager import PassManager
from tests.passes.support import M55, U55, exported, model, operators, target_settings
from tests.support import applied, slow, zoo

LAYERS = zoo("layers")


def spotter():
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.AvgPool2d((10, 5)), nn.Flatten(), nn.Linear(8, 4)
    return model(lambda net, x: net(x), nn.Sequential(*layers), shape=(1, 1, 10, 5))


def decoder():
    layers = nn.ConvTranspose2d(4, 4, 3, 3, 1), nn.ReLU(), nn.Upsample(scale_factor=3), nn.Conv2d(4, 2, 1)
    return model(lambda net, x: net(x), nn.Sequential(*layers), shape=(1, 4, 3, 3))


def quantized(source, target):
    module, examples = source
    choice, backend = Choice("a8w8", True), backends.for_profile(target_settings(target, None)[0])
    graph = prepare_pt2e(exported(module, examples), backend.quantizer(Plan(choice, [], lambda _: choice, "float")))
    samples = [tuple(map(torch.randn_like, examples)) for _ in range(8)]
    list(eager.run(graph, samples))
    return graphs.export(convert_pt2e(graph)), samples


def lowered(program, target):
    profile, module = target_settings(target, None)[0], graphs.unlift(program)
    rewrite.fill_values(module)
    origins.stamp(module, lambda frames: ("model.py", 1))
    known = backends.for_profile(profile).annotated()
    context = Context(profile.traits, known, list, lambda _: False, target=profile.capabilities)
    passes = PassManager(
        loading.load(Selection(references=[x.reference for x in catalog().values() if x.point == "float"])), context
    )
    return already_quantized.lowered(module, passes), passes


@pytest.mark.parametrize(
    ("source", "fixes"),
    [
        (spotter, {"wide-stride"}),
        (decoder, {"transposed-convolution", "resize"}),
        slow(LAYERS.conv3d, {"volume-layer"}),
        slow(LAYERS.batch_pooling, {"batch-pooling"}),
    ],
)
def test_no_code_changes(source, fixes):
    program, samples = quantized(source(), U55)
    module, passes = lowered(program, U55)
    assert {repair.fix for repair in passes.repairs} >= fixes
    for (before,), (after,) in zip(eager.run(graphs.unlift(program), samples), eager.run(module, samples), strict=True):
        assert torch.equal(before, after)


def test_a_rewrite_that_needs_another_range_is_declined():
    module, passes = lowered(quantized(LAYERS.layer_norm(), M55)[0], M55)
    assert "layer_norm" in operators(module)
    assert (passes.repairs, {x.why for x in passes.declines}) == (
        [],
        {"the model is quantized already, and the rewrite would not be exact"},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target", "fix"),
    [(spotter, U55, "wide-stride"), (decoder, U55, "transposed-convolution"), (decoder, M55, "resize")],
)
def test_it_builds_in_integers(source, target, fix):
    program, samples = quantized(source(), target)
    torch.export.save(program, "model.pt2")
    np.save("samples.npy", np.stack([x for (x,) in samples]))
    keys = {"qpipe": 1, "model": "model.pt2", "data": {"evaluation": "samples.npy"}, "target": target}
    Path("model.yaml").write_text(yaml.safe_dump(keys))
    report = qpipe.build("model.yaml")
    assert fix in applied(report)
    assert (report.findings, len(report.delegates)) == ([], 1 if target == U55 else 0)


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, M55])
def test_a_graph_from_another_quantizer_builds_in_integers(target):
    """XNNPACK's leaves none of Arm's marks, and its biases in float."""
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 4)
    source = model(lambda net, x: net(x), nn.Sequential(*layers), shape=(1, 1, 6, 6))
    torch.export.save(quantized(source, "xnnpack")[0], "model.pt2")
    Path("model.yaml").write_text(yaml.safe_dump({"qpipe": 1, "model": "model.pt2", "target": target}))
    report = qpipe.build("model.yaml")
    assert (report.findings, len(report.delegates)) == ([], 1 if target == U55 else 0)
