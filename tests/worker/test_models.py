"""The models and checkpoints that people have."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import qpipe
from qpipe.report.views import terminal
from qpipe.worker.frontend import weights
from tests.support import ROOT, ZOO, fired, run, status

NET = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x * {gain}
"""


def portable(model, **files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("spec.yaml").write_text(yaml.safe_dump({"qpipe": 1, "model": model, "target": "portable"}))
    return qpipe.build("spec.yaml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "imports", "more"),
    [
        ("net.py:Net", "from gains import GAIN", {"gains.py": "GAIN = 3"}),
        (
            "pkg/sub/net.py:Net",
            "from ..gains import GAIN",
            {"pkg/gains.py": "GAIN = 3", "pkg/__init__.py": "", "pkg/sub/__init__.py": ""},
        ),
        ("models/net.py:Net", "from .gains import GAIN", {"models/gains.py": "GAIN = 3"}),
        ("models/net.py:Net", "from utils.gains import GAIN", {"utils/gains.py": "GAIN = 3"}),
        ("pkg.net:Net", "from pkg.gains import GAIN", {"pkg/gains.py": "GAIN = 3", "pkg/__init__.py": ""}),
        ("mon modèle/random.py:Net", "GAIN = 3", {}),
    ],
)
def test_sources_with_their_imports(source, imports, more):
    file = source.partition(":")[0]
    file = file if file.endswith(".py") else file.replace(".", "/") + ".py"
    report = portable(
        {"source": source, "inputs": [{"shape": [2]}]}, **{file: imports + NET.format(gain="GAIN")}, **more
    )
    assert run(report, [np.ones((1, 2))])[0].tolist() == [[3, 3]]


def test_a_file_written_for_upstreams_script():
    text = NET.format(gain=2) + "ModelUnderTest, ModelInputs = Net(), (torch.ones(1, 3),)"
    assert portable("net.py", **{"net.py": text}).inputs[0].shape == [1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("declared", [True, False])
def test_keyword_inputs(declared):
    text = (
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x, unused=None, *, shift, gain=2):\n"
        "        return x * gain - shift, None\n"
        "def made():\n"
        "    return Net(), (torch.ones(2),), {'gain': 2, 'shift': torch.ones(2)}\n"
    )
    inputs = [{"name": "x", "shape": [2]}, {"name": "shift", "shape": [2]}]
    report = portable({"source": "net.py:Net", "inputs": inputs} if declared else "net.py:made", **{"net.py": text})
    assert [port.name for port in report.inputs] == ["x", "shift"]
    assert run(report, [np.full((1, 2), 5), np.ones((1, 2))])[0].tolist() == [[9, 9]]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("net.py:Nett", 'no "Nett"'),
        ("net.py:Net", "shapes of the model's inputs"),
        ("net.py", "defines no ModelUnderTest"),
        ("nowhere.net:Net", "no module"),
        ({"source": f"{ZOO}/faults.py:misbehaving", "args": {"widht": 2}}, "widht"),
        ({"source": "net.py:Net", "inputs": [{"shape": [1]}, {"shape": [1]}]}, "do not fit forward"),
    ],
)
def test_mistakes_are_located_in_the_spec(model, message):
    with pytest.raises(qpipe.UsageError, match=message) as failure:
        portable(model, **{"net.py": NET.format(gain=1)})
    assert failure.value.location.file == "spec.yaml"


def test_a_failing_stage_gives_its_name_the_cause_and_the_line(cli, spec):
    result = cli("build", spec("faults:branches_on_data"))
    assert result.status == 4
    assert "the export stage failed" in result.err
    assert "if x.sum() > 0" in result.err
    assert "Traceback" not in result.err
    assert "Traceback" in Path("build/model/rejected/build.log").read_text()


def test_a_failure_deep_in_the_passes_still_names_the_models_line(build):
    with pytest.raises(qpipe.StageError, match=r"the lower stage failed: .*\(at linear\)") as failure:
        build("cases:computed_weight", fixes="none")
    assert failure.value.location.file == "cases.py"


def test_a_native_crash_costs_one_build(build):
    with pytest.raises(qpipe.StageError, match="SIGABRT"):
        portable({"source": f"{ZOO}/faults.py:misbehaving", "args": {"how": "crashes"}})
    assert build().passed


WRAPPINGS = {
    "plain": lambda state: state,
    "lightning": lambda state: {"epoch": 3, "state_dict": {f"model.{key}": x for key, x in state.items()}},
    "parallel": lambda state: {"model": {f"module.{key}": x for key, x in state.items()}, "optimizer": {}},
    "compiled": lambda state: {f"_orig_mod.module.{key}": x for key, x in state.items()},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_checkpoints(digits, wrapping):
    state = load_file(digits.with_name("weights.safetensors"))
    torch.save(WRAPPINGS[wrapping](state), "checkpoint.pt")
    weights.load(module := runpy.run_path(str(digits.with_name("model.py")))["Digits"](), Path("checkpoint.pt"))
    assert all(torch.equal(module.state_dict()[key], x) for key, x in state.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: {key.replace("head", "fc"): x for key, x in state.items()},
            "missing: head.weight, head.bias; unexpected: fc.",
        ),
        (lambda state: state | {"head.bias": torch.zeros(3)}, r"head.bias is \[3\] for \[10\]"),
        (lambda state: torch.nn.Linear(1, 1), "Python objects besides tensors"),
        (lambda state: {"epoch": 3}, "no state dict"),
    ],
)
def test_checkpoints_that_do_not_fit(digits, change, message):
    torch.save(change(load_file(digits.with_name("weights.safetensors"))), "checkpoint.pt")
    with pytest.raises(qpipe.UsageError, match=message):
        qpipe.build(digits, set={"model.weights": "checkpoint.pt"})


@pytest.mark.slow
def test_exported_programs_float_and_quantized(digits):
    from executorch.backends.arm.ethosu import EthosUCompileSpec
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    model = runpy.run_path(str(digits.with_name("model.py")))["Digits"]().eval()
    model.load_state_dict(load_file(digits.with_name("weights.safetensors")))
    torch.export.save(torch.export.export(model, (torch.zeros(1, 1, 8, 8),)), "float.pt2")
    quantizer = EthosUQuantizer(EthosUCompileSpec("ethos-u55-128")).set_global(get_symmetric_quantization_config())
    torch.export.save(
        runpy.run_path(str(ROOT / "tests/worker/upstream_flow.py"))["quantized"](digits.parent, quantizer),
        "quantized.pt2",
    )

    def built(file, **more):
        return qpipe.build(digits, set={"model": {"source": file, "weights": None, "inputs": None}, **more})

    assert built("float.pt2").pte.sha256 == qpipe.build(digits).pte.sha256
    expected = qpipe.build(digits, set=["quantizer.recover=off", "fixes.disable=[input-grid]"]).pte.sha256
    report = built("quantized.pt2", **{"data.calibration": None})
    assert (report.pte.sha256, status(report, "lowering-mismatch"), status(report, "quantization-error")) == (
        expected,
        "passed",
        "skipped",
    )
    assert (report.reference, report.metrics["float_top1"], report.metrics["quantized_sqnr_db"]) == (
        "quantized",
        None,
        None,
    )
    assert "float" not in terminal.summary(report).plain
    assert fired(built("quantized.pt2", **{"data.calibration": None, "checks.accuracy.min": 0.9999})) == {"accuracy"}
    with pytest.raises(qpipe.UsageError, match="quantized already"):
        built("quantized.pt2", quantizer="auto")
    with pytest.raises(qpipe.UsageError, match="needs calibration data"):
        built("float.pt2", **{"data.calibration": None})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "args"),
    [("timm:test_resnet", {"pretrained": False}), ("torchvision:squeezenet1_1", {"weights": None})],
)
def test_model_zoos_bring_their_preprocessing(source, args):
    pytest.importorskip(source.partition(":")[0])
    model = {"source": source, "args": args, "inputs": [{"shape": [1, 3, 32, 32]}]}
    data = {"evaluation": {"path": str(ROOT / "recipes/resnet18/photos"), "limit": 2}}
    Path("spec.yaml").write_text(yaml.safe_dump({"qpipe": 1, "model": model, "data": data, "target": "portable"}))
    report = qpipe.build("spec.yaml")
    assert report.passed
    assert report.preprocess.resize > 32
    assert report.preprocess.std != [1]


@pytest.mark.parametrize("target", ["ethos-u85-256", "xnnpack"])
def test_the_resnet_recipe_is_valid(cli, target):
    assert cli("validate", ROOT / "recipes/resnet18/resnet18.yaml", "--set", f"target={target}").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ethos-u85-256", "xnnpack"])
def test_the_resnet_recipe_sees_the_coffee(cli, target):
    recipe = shutil.copytree(ROOT / "recipes/resnet18", Path("resnet18")) / "resnet18.yaml"
    assert qpipe.build(recipe, set={"target": target}).passed
    scores = cli("run", "build/resnet18", "resnet18/photos/coffee.jpg", "--json").json["outputs"]["output"]
    assert np.argmax(scores) in (967, 968)  # ImageNet's espresso and cup


@pytest.mark.parametrize(
    ("layer", "tracer", "is_refused"),
    [
        ("BatchNorm1d(4)", "torch.fx.symbolic_trace({})", False),
        ("BatchNorm1d(4)", "torch.export.export({}, (torch.ones(2, 4),)).module()", True),
        ("Dropout()", "torch.export.export({}, (torch.ones(2, 4),)).module()", True),
        ("BatchNorm1d(4, track_running_stats=False)", "torch.export.export({}, (torch.ones(2, 4),)).module()", False),
    ],
)
def test_a_graph_module_in_training_mode(layer, tracer, is_refused):
    traced = tracer.format(f"torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.{layer})")
    Path("model.py").write_text(f"import torch\nnet = lambda: ({traced}, torch.randn(2, 4))\n")
    Path("spec.yaml").write_text("qpipe: 1\nmodel: model.py:net\ntarget: portable\n")
    if is_refused:
        with pytest.raises(qpipe.UsageError, match="traced in training mode"):
            qpipe.build("spec.yaml")
    else:
        report = qpipe.build("spec.yaml")
        assert status(report, "state") == "skipped", "a norm that still trains would write its statistics"
