"""Sizes that vary, and transformers on XNNPACK."""

import runpy
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import yaml

import qpipe
from tests.firmware.toolchain import run_on_the_host
from tests.support import ROOT, ZOO, decibels, finding, fired, slow, zoo

TOKENS = {"name": "tokens", "min": 1, "max": 40}
TAGGER = {
    "model": {"source": f"{ZOO}/varying.py:Tagger", "inputs": [{"shape": [1, TOKENS], "dtype": "int64"}]},
    "data": {"calibration": f"{ZOO}/varying.py:texts"},
    "target": "xnnpack",
}


def written(**keys):
    Path("model.yaml").write_text(yaml.safe_dump({"qpipe": 1} | keys))
    return "model.yaml"


def outputs_for(cli, report, samples):
    Path("samples").mkdir()
    for index, sample in enumerate(samples):
        np.save(f"samples/{index:03d}.npy", sample)
    return cli("run", report.folder, "samples", "--json").json["outputs"]


@pytest.mark.parametrize(
    ("keys", "least_db"),
    [({"target": "portable"}, 100), slow({"quantizer": "dynamic"}, 34), slow({"checks": {"cpu-fallback": "off"}}, 24)],
)
def test_it_is_right_at_lengths_that_no_sample_had(cli, keys, least_db):
    report = qpipe.build(written(**TAGGER | keys))
    assert not report.findings
    assert [[axis.model_dump() for axis in port.varies] for port in report.outputs] == [[{"axis": 1} | TOKENS], []]
    texts = [torch.randint(200, (1, length), generator=torch.manual_seed(0)) for length in (1, 2, 40, 27)]
    module = zoo("varying").Tagger().eval()
    for text, tags in zip(texts, outputs_for(cli, report, texts)["tags"], strict=True):
        assert decibels(module(text)["tags"].detach().numpy(), np.array(tags)) > least_db


@pytest.mark.slow
def test_an_input_with_a_large_offset(cli):
    model = {"source": f"{ZOO}/varying.py:Barometer", "inputs": [{"shape": [TOKENS, 4]}]}
    report = qpipe.build(written(model=model, data={"calibration": f"{ZOO}/varying.py:readings"}, target="xnnpack"))
    readings = 1013 + torch.randn(40, 4, generator=torch.manual_seed(0))
    ((result,),) = outputs_for(cli, report, [readings]).values()
    assert decibels(zoo("varying").Barometer()(readings).detach(), result) > 24


@pytest.mark.slow
def test_two_sizes_vary_apart_from_a_pt2(cli):
    module, dimension = zoo("varying").Convolutions().eval(), torch.export.Dim
    shapes = ({2: dimension("h", min=4, max=24), 3: dimension("w", min=4, max=20)},)
    torch.export.save(torch.export.export(module, (torch.randn(1, 3, 8, 9),), dynamic_shapes=shapes), "model.pt2")
    keys = {"model": "model.pt2", "data": {"calibration": f"{ZOO}/varying.py:pictures"}}
    interface = {"inputs": {"pixels": {"layout": "channels-last", "dtype": "int8"}}}
    report = qpipe.build(written(**keys, target="xnnpack", interface=interface))
    assert not report.findings
    assert [(x.axis, x.min, x.max) for x in report.inputs[0].varies] == [(1, 4, 24), (2, 4, 20)]
    pictures = [torch.randn(1, 3, *size) for size in ((4, 20), (24, 5))]
    for picture, actual in zip(pictures, outputs_for(cli, report, pictures)["output"], strict=True):
        assert decibels(module(picture).detach().numpy(), np.array(actual)) > 24
    with pytest.raises(qpipe.UsageError, match="has dynamic shapes, and cortex-m4 has fixed sizes"):
        qpipe.build(written(**keys, target="cortex-m4"))


@pytest.mark.slow
def test_the_c_interface_sets_a_size():
    qpipe.build(written(**TAGGER, quantizer="dynamic", outputs=["c-api"]))
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_api.h"\n'
        "int main(void) {\n"
        "  static float tags[MODEL_OUTPUT_0_ELEMENTS];\n"
        "  if (model_init() || model_self_test() || model_set_size_tokens(3)) return 1;\n"
        "  if (model_set_size_tokens(MODEL_SIZE_TOKENS_MAX + 1) != MODEL_ERROR_SIZE) return 2;\n"
        "  for (int at = 0; at < 3; ++at) model_input_0()[at] = 7 * at;\n"
        "  if (model_run()) return 3;\n"
        "  model_get_output_0(tags);\n"
        '  for (size_t at = 0; at < 5 * model_output_0_size(1) + 1; ++at) printf("%f ", tags[at]);\n'
        "  return model_self_test();\n"
        "}\n"
    )
    *tags, beyond = map(float, run_on_the_host("main.c").split())
    expected = zoo("varying").Tagger().eval()(torch.tensor([[0, 7, 14]]))["tags"].detach().numpy().ravel()
    assert (decibels(expected, np.array(tags)) > 30, beyond) == (True, 0)


@pytest.mark.parametrize("target", ["ethos-u55-128", "cortex-m4", "tosa-1.0+int", "vgf"])
def test_other_targets_refuse_it_and_name_the_way(cli, target):
    result = cli("validate", written(**TAGGER | {"target": target}))
    assert (result.status, "tokens varies" in result.err, "`methods`" in result.err) == (2, True, True)


@pytest.mark.slow
def test_a_model_that_holds_for_some_sizes_only_is_not_shipped():
    def build(name, shape):
        model = {"source": f"{ZOO}/varying.py:{name}", "inputs": [{"shape": shape}]}
        return qpipe.build(written(model=model, target="portable"))

    with pytest.raises(qpipe.UsageError, match="does not hold for every size"):
        build("Baked", [1, TOKENS])
    assert "export-mismatch" in fired(build("WrongWhenAlone", [1, TOKENS, 4]), "error")


@pytest.mark.slow
def test_weights_of_four_bits_are_stored_so():
    checks = {"quantization-error": {"warning_db": 15}}
    wide, narrow = (
        qpipe.build(written(**TAGGER, checks=checks, quantizer={"scheme": "dynamic", "weight_bits": bits}))
        for bits in (8, 4)
    )
    weights = sum(x.numel() for x in zoo("varying").Tagger().parameters() if x.dim() == 2)
    assert not narrow.findings
    assert wide.pte.bytes - narrow.pte.bytes > 0.45 * weights


@pytest.mark.slow
def test_a_dynamic_layer_is_held_to_a_graph_that_rounds_as_it_does():
    model = {
        "source": "torch.nn:Linear",
        "args": {"in_features": 32, "out_features": 8},
        "inputs": [{"shape": [5, 32]}],
    }
    report = qpipe.build(written(model=model, target="xnnpack", quantizer="dynamic"))
    assert report.metrics["lowering_sqnr_db"] > report.metrics["sqnr_db"] + 20
    assert "verified on random ones" in finding(report, "calibration-data").message


@pytest.mark.parametrize(
    ("quantizer", "text"),
    [
        ({"scheme": "dynamic", "weight_bits": 5}, "no 5-bit weights"),
        ({"scheme": "dynamic", "overrides": [{"module": "head", "per_channel": False}]}, "a scale for each channel"),
        ({"overrides": [{"module": "head", "weight_bits": 4}]}, "stores every weight in 8 bits"),
        slow({"overrides": [{"type": "LayerNorm", "scheme": "a8w8"}]}, "does not quantize layer_norm"),
        slow(
            {"scheme": "dynamic", "overrides": [{"op": "mean", "weight_bits": 4}]},
            "matches no quantized convolution or linear layer",
        ),
    ],
)
def test_an_override_that_cannot_be_honoured_is_an_error(quantizer, text):
    with pytest.raises(qpipe.UsageError, match=text):
        qpipe.build(written(**TAGGER, quantizer=quantizer))


@pytest.mark.slow
def test_the_minilm_recipe(cli):
    recipe = ROOT / "recipes" / "minilm"
    report, code = qpipe.build(recipe / "minilm.yaml", strict=True), runpy.run_path(recipe / "model.py")
    module = code["Encoder"]().eval()
    assert not report.findings
    assert report.pte.bytes < 0.3 * sum(x.nbytes for x in module.parameters())
    tokenizer = code["AutoTokenizer"].from_pretrained(code["NAME"])
    words = tokenizer(topics["objects"][:2000], return_tensors="pt").input_ids  # no text of the recipe's
    texts = [words[:, :length] for length in (1, 2, 3, 17, 64, 127, 128)]
    actual = torch.tensor(outputs_for(cli, report, texts)["embedding"])
    expected = torch.stack([module(text)["embedding"] for text in texts])
    assert texts[-1].shape == (1, 128)
    assert torch.cosine_similarity(expected, actual, -1).min() >= 0.99
