"""Saving the Q/DQ graph and folding it later gives what converting the calibrated graph at once does."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.granularity import PerGroup
from torchao.quantization.pt2e._affine_quantization import AffineQuantizedMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer
from torchao.quantization.quant_primitives import MappingType

from qpipe.jobs import Artifact
from qpipe.worker.ir import eager, graphs
from qpipe.worker.quantize import unfolded
from tests.passes.support import assert_same_function, exported, model, operators

GROUPED = {"mapping_type": MappingType.SYMMETRIC, "target_dtype": torch.int8, "granularity": PerGroup(4)}
SPECS = {
    "histogram": QuantizationSpec(torch.int8, pt2e.HistogramObserver, -128, 127, torch.per_tensor_affine),
    "by channel": QuantizationSpec(
        torch.int8, pt2e.PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, 1
    ),
    "dynamic": QuantizationSpec(
        torch.int8, pt2e.PlaceholderObserver, -128, 127, torch.per_tensor_affine, is_dynamic=True
    ),
    "by group": QuantizationSpec(torch.int8, AffineQuantizedMinMaxObserver.with_args(**GROUPED), -127, 127),
}


class OfInput(Quantizer):
    def __init__(self, spec):
        self.spec = spec

    def annotate(self, module):
        (linear,) = graphs.calls(module, "linear")
        linear.meta["quantization_annotation"] = QuantizationAnnotation({linear.args[0]: self.spec}, _annotated=True)

    def validate(self, module):
        pass


@pytest.mark.parametrize("kind", SPECS)
def test_the_ranges_carry_over(kind):
    source = model(lambda linear, x: linear(x), nn.Linear(8, 2), shape=(2, 8))
    calibrated, fresh = (prepare_pt2e(exported(*source), OfInput(SPECS[kind])) for _ in range(2))
    samples = [(torch.randn(2, 8) * gain,) for gain in (1, 5, 3)]
    for module in calibrated, fresh:
        list(eager.run(module, samples))
    graphs.save(graphs.export(unfolded.convert(fresh)), Path())
    unfolded.fold(actual := graphs.unlift(graphs.load(Artifact(Path(), ""))))
    expected = convert_pt2e(calibrated)
    assert len(graphs.calls(actual)) > 2
    assert operators(actual) == operators(expected)
    assert_same_function(list(eager.run(expected, samples)), list(eager.run(actual, samples)), min_db=200)
