"""Further entry points, each compared with the user's module by none of qpipe's own measurements."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import qpipe
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte
from tests.firmware.calls import called_from_c
from tests.support import ZOO, decibels, fired, slow, zoo

M4, U55 = "cortex-m4", "ethos-u55-128"


def method(*shape, count=40, **keys):
    file = Path(f"{shape[-1]}.npy")
    np.save(file, np.random.default_rng(0).standard_normal((count, *shape), np.float32))
    return {"inputs": [{"shape": list(shape)}], "data": {"calibration": str(file)}} | keys


def both():
    return {"encode": method(1, 8), "decode": method(1, 16, count=70)}


@pytest.mark.parametrize("target", [M4, slow(U55)])
def test_an_autoencoder(build, cli, target):
    report = build("stateful:autoencoder", target, methods=both(), quantizer={"io": "int8"})
    assert not report.findings
    assert set(report.methods) == {"forward", "encode", "decode"}
    assert [port.shape for port in (*report.inputs, *report.outputs)] == [[1, 8], [1, 8]]
    assert report.metrics["sqnr_db"] == report.methods["forward"].metrics["sqnr_db"]
    assert report.methods["decode"].data["calibration"].samples == 70
    module, _ = zoo("stateful").autoencoder()
    alone = shutil.copy(report.pte.path, "alone.pte")  # with no report, the scales come from its constant methods
    for name, width in (("encode", 8), ("decode", 16), ("forward", 8)):
        np.save("new.npy", samples := np.random.default_rng(1).standard_normal((16, 1, width), np.float32))
        expected = getattr(module, name)(torch.from_numpy(samples)).detach().numpy()
        for source in (report.folder, alone):
            (actual,) = cli("run", source, "new.npy", "--method", name, "--json").json["outputs"].values()
            assert decibels(expected, np.array(actual)) > 24


@pytest.mark.parametrize("quantizer", [None, slow({"recover": "on"})])
def test_a_weight_that_several_methods_use_is_stored_once(build, quantizer):
    report = build("stateful:autoencoder", M4, methods=both(), quantizer=quantizer or {"io": "int8"})
    pte = Pte(Path(report.pte.path).read_bytes())
    places = {}
    for own, plan in zip(contents.describe(pte).methods, pte.program.execution_plan, strict=False):
        weights = (step.tensors["weights"] for step in own.instructions if step.name == "quantized_linear")
        places[own.name] = [plan.values[weight.id].val.data_buffer_idx for weight in weights]
    assert places["encode"][-1] == places["decode"][0]
    assert places["forward"] == places["encode"] + places["decode"]


@pytest.mark.slow
def test_commands_take_a_method(spec, cli):
    path = spec("stateful:autoencoder", U55, methods=both(), outputs=["html", "bundled"])
    pte = qpipe.build(path).pte.path
    assert [x["name"] for x in cli("inspect", pte, "--method", "decode", "--json").json["methods"]] == ["decode"]
    layers = cli("trace", path, "--method", "decode", "--json").json["layers"]
    assert [x["module"] for x in layers] == ["", "mixer", "decoder.0", "decoder.2"]
    assert all(x["runs_on"] == "npu" and x["cycles"] for x in layers[1:])
    assert "<code>decode</code>" in Path("build/model/report.html").read_text()

    codes = torch.randn(4, 1, 16, generator=torch.manual_seed(0))
    expected = zoo("stateful").autoencoder()[0].decode(codes).detach()
    for gain, status in ((1, 0), (2, 1)):
        np.savez("data.npz", input_0=codes, expected_0=gain * expected)
        assert cli("check", pte, "--target", U55, "--method", "decode", "--data", "data.npz").status == status
    for command in (["inspect", pte], ["run", pte, "16.npy"], ["check", pte, "--target", U55], ["trace", path]):
        result = cli(*command, "--method", "decod")
        assert (result.status, '"decode"' in result.err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "keys"), [(M4, {}), (U55, {"firmware": {"overlay": True}}), ("portable", {})])
def test_methods_share_state(build, target, keys):
    methods = {"prime": method(1, 16), "peek": {}, "fade": None}
    report = build("stateful:primed", target, methods=methods, outputs=["c-api"], **keys)
    assert not report.findings
    module, _ = zoo("stateful").primed()
    torch.manual_seed(5)
    widths = {"forward": [8], "prime": [16], "peek": [], "fade": []}
    order = ["peek", "forward", "prime", "forward", "forward", "peek", "fade", "peek", "prime", "peek", "forward"]
    calls = [(name, [torch.randn(1, width) for width in widths[name]]) for name in order]
    with torch.no_grad():
        expected = [x for name, inputs in calls if (x := getattr(module, name)(*inputs)) is not None]
    assert decibels(torch.cat(expected).numpy().ravel(), called_from_c(report, calls)) > 24


@pytest.mark.slow
def test_one_method_feeds_another(build):
    interface = {"outputs": {"output": {"feeds": "decode.z", "dtype": "int8"}}}
    methods = {"encode": method(1, 8, interface=interface), "decode": {"inputs": [{"shape": [1, 16]}]}}
    report = build("stateful:autoencoder", M4, methods=methods, outputs=["c-api"])
    (code,), (fed,) = report.methods["encode"].outputs, report.methods["decode"].inputs
    assert not report.findings
    assert (
        (code.dtype, code.scale, code.zero_point) == (fed.dtype, fed.scale, fed.zero_point) != ("float32", None, None)
    )
    x = torch.randn(1, 8, generator=torch.manual_seed(0))
    actual = called_from_c(report, [("encode", [x]), ("forward", [-x]), ("decode", [])])[-8:]
    assert decibels(zoo("stateful").autoencoder()[0](x).detach().numpy().ravel(), actual) > 24


@pytest.mark.slow
def test_a_method_with_labels_is_held_to_its_accuracy(build):
    codes = torch.randn(300, 16, generator=torch.manual_seed(0))
    np.savez("codes.npz", z=codes, y=zoo("stateful").autoencoder()[0].decode(codes).argmax(1))
    np.save("faint.npy", codes / 50)
    for calibration, holds in (("codes.npz", True), ("faint.npy", False)):
        data = {"calibration": calibration, "evaluation": {"path": "codes.npz", "labels": "y"}}
        checks = {"accuracy": {"max_drop": 0.05}, "quantization-error": "off"}
        report = build("stateful:autoencoder", M4, methods={"decode": method(1, 16, data=data)}, checks=checks)
        assert report.methods["decode"].metrics["float_top1"] == 1
        assert [x.method for x in report.findings if x.check == "accuracy"] == ([] if holds else ["decode"])


@pytest.mark.slow
def test_a_rule_may_match_in_one_method_only(build):
    quantizer = {"overrides": [{"call": "decode.linear", "scheme": "float"}]}
    report = build("stateful:autoencoder", M4, methods=both(), quantizer=quantizer)
    assert not fired(report)
    assert [name for name, own in report.methods.items() if "aten::addmm.out" in own.operators] == ["decode"]


@pytest.mark.parametrize(
    ("methods", "text"),
    [
        ({"forward": {}}, "every program has forward"),
        ({"my method": {}}, "cannot name a method"),
        ({"prime": {"inputs": [{"shape": [1, 16]}]}}, "quantizing prime needs calibration data"),
        ({"peek": {"data": {"calibration": "random"}}}, "peek has data, and no inputs"),
        slow({"prim": {}}, 'the model has no method "prim"'),
        slow({"prime": {}}, "methods.prime.inputs do not fit prime(z)"),
        slow(
            {"prime": {"inputs": [{"shape": [1, 5]}], "data": {"calibration": "random"}}}, "prime fails on the declared"
        ),
        slow({"idle": {}}, "idle returns no tensor, and changes no state"),
    ],
)
def test_a_bad_method_is_pointed_at(build, methods, text):
    with pytest.raises(qpipe.QpipeError) as error:
        build("stateful:primed", M4, methods=methods)
    assert text in error.value.message
    assert error.value.key[:2] == ("methods", *methods)


FAULTS = {
    "cpu-fallback": ("cases:functional_relu6", U55, {}),
    "float-island": ("cases:narrow_input", U55, {}),
    "unfused-activation": ("cases:conv_relu_cat", U55, {}),
    "kernel-dtype": ("cases:relu_after_view", "cortex-m55", {}),
    "delegate-boundary": ("cases:roll_output", "tosa-1.0+int+fp", {}),
    "isa-contract": ("cases:strided_row_conv", "cortex-m55", {}),
    "state": ("cases:running_state", "xnnpack", {}),
    "missing-kernels": ("faults:no_kernel", "cortex-m55", {}),
    "npu-mismatch": ("miscompiled:skip_connection", U55, {}),
    "io-contract": ("cases:plain_cnn", "cortex-m55", {"interface": {"outputs": {"output": {"dtype": "int8"}}}}),
    "budget": ("cases:plain_cnn", U55, {}),
    "export-mismatch": ("faults:python_state", "cortex-m55", {}),
}
"""`memory-plan` and `layout` are tested on edited files, in checks/test_on_files.py."""

FLOAT_TAIL = """
import torch
from qpipe.fixes import Fix

class FloatTail(Fix):
    name, point = "float-tail", "final"

    def apply(self, module, context):
        *others, last = (end := module.graph.output_node()).args[0]
        with module.graph.inserting_before(end):
            end.args = ((*others, module.graph.call_function(torch.ops.aten.clone.default, (last,))),)
"""


@pytest.mark.slow
@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_in_the_second_method_is_found_there(check):
    model, target, keys = FAULTS[check]
    module, _, name = model.partition(":")
    examples = getattr(zoo(module), name)()[1]
    data = {"calibration": {"source": f"{ZOO}/samples.py:like", "args": {"model": model, "count": 8, "seed": 1}}}
    methods = {"second": {"inputs": [{"shape": list(x.shape)} for x in examples], "data": data} | keys}
    source = {"source": f"{ZOO}/stateful.py:behind", "args": {"model": model}}
    settings = {"model": source, "data": method(1, 8)["data"], "methods": methods, "fixes": "none"}
    settings |= {"checks": {"budget": {"npu_cycles": 1000}}} if check == "budget" else {}
    settings |= {"fixes": ["passes.py:FloatTail"]} if check == "io-contract" else {}
    Path("passes.py").write_text(FLOAT_TAIL)
    Path("two.yaml").write_text(yaml.safe_dump({"qpipe": 1, "target": target} | settings))
    found = [finding for finding in qpipe.build("two.yaml").findings if finding.check == check]
    assert found
    place = "other.calls" if check == "export-mismatch" else "second"
    assert all(place in finding.message for finding in found)


def test_each_method_with_labels_is_held_to_chance(build):
    codes = torch.randn(200, 16, generator=torch.manual_seed(0))
    np.savez("codes.npz", z=codes, y=zoo("stateful").autoencoder()[0].decode(codes).argmin(1))
    data = {"evaluation": {"path": "codes.npz", "labels": "y"}}
    report = build("stateful:autoencoder", "portable", methods={"decode": method(1, 16, data=data)})
    assert [(x.check, x.method, "chance gives" in x.message) for x in report.findings] == [
        ("float-model", "decode", True)
    ]
