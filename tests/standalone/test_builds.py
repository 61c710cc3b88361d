"""Standalone builds take what other targets take, and are right by none of qpipe's own measurements."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import qpipe
from tests.firmware.calls import called_from_c
from tests.firmware.toolchain import HERE, output, run_on_the_host
from tests.standalone.support import M0, M4, M55, WARNINGS, needs_qemu, standalone
from tests.support import ZOO, decibels, finding, fired, run, slow, sqnr_on_new_inputs, status, table, zoo, zoo_spec
from tests.test_methods import both, method
from tests.test_streaming import TIED, noise

ROWS = {f"{file}:{row['model']}": row for file in ("cases", "layers") for row in table(ZOO / f"{file}.tsv")}


@pytest.mark.slow
@pytest.mark.parametrize("model", ROWS)
def test_a_case_builds_right(build, model):
    extra = yaml.safe_load(ROWS[model].get("extra", "{}"))
    report = build(model, standalone(), **{key: x for key, x in extra.items() if key != "partitioner"})
    assert (report.passed, status(report, "firmware-mismatch")) == (True, "passed")
    assert sqnr_on_new_inputs(report, model) >= 24
    assert fired(report) <= {"state"}


@pytest.mark.parametrize("core", [M4, slow(M0), pytest.param(M55, marks=[needs_qemu, pytest.mark.slow])])
def test_firmware_uses_the_same_interface_as_under_executorch(build, core):
    report = build(target=standalone(core), quantizer={"io": "int8"})
    assert (report.findings, report.pte, report.requires) == ([], None, {})
    samples = torch.randn(5, 1, 3, 8, 8, generator=torch.manual_seed(0))
    Path("inputs.bin").write_bytes(samples.numpy().tobytes())
    statuses = [
        int(line.split()[-1])
        for line in run_on_the_host(HERE / "caller.c", Path(report.folder), "model", "-w").splitlines()
    ]
    assert statuses[:9] == [-1, 0, 0, 0, 0, 0, 0, 0, -2]
    (expected,) = run(report, [samples])
    assert np.array_equal(np.fromfile("outputs.bin", np.float32), np.tile(expected.ravel(), 3))
    assert decibels(zoo("cases").plain_cnn()[0](samples[:, 0]).detach().numpy(), expected[:, 0]) > 24


@pytest.mark.parametrize(
    ("quantizer", "least_db"),
    [
        ("none", 100),
        slow({"scheme": "a16w8", "io": "int16"}, 40),
        slow({"weight_bits": 4, "io": "uint8"}, 15),
        slow({"scheme": "a8w4"}, 15),
        slow({"scheme": "auto"}, 24),
        slow({"overrides": [{"op": "linear", "scheme": "float"}]}, 30),
        slow({"overrides": [{"op": "conv2d", "scheme": "a16w8"}]}, 30),
    ],
)
def test_every_precision(build, quantizer, least_db):
    report = build(target=standalone(M0), quantizer=quantizer)
    assert fired(report) <= {"quantization-error"}
    assert report.passed
    assert sqnr_on_new_inputs(report, "cases:plain_cnn") > least_db


@pytest.mark.slow
@pytest.mark.parametrize("title", zoo("torch_layers").SECTIONS)
def test_every_layer_builds_in_float(title):
    texts = list(zoo("torch_layers").SECTIONS[title])
    spec = zoo_spec("torch_layers:several", standalone(), args={"texts": texts}) | {"quantizer": "none"}
    Path("model.yaml").write_text(yaml.safe_dump(spec))
    report = qpipe.build("model.yaml")
    assert (report.findings, report.metrics["sqnr_db"] > 90) == ([], True)


@pytest.mark.slow
def test_float_work_that_the_spec_does_not_ask_for_is_named(build):
    fallback = finding(build("layers:gru_cell", standalone(), fixes={"disable": ["recurrent-layer"]}), "cpu-fallback")
    assert (fallback.origin.module, fallback.message) == ("r", "gru_cell runs in float on the CPU")


@pytest.mark.slow
@pytest.mark.parametrize("quantizer", ["none", {}])
@pytest.mark.parametrize(
    "model",
    [
        *(f"stateful:{x}" for x in ("window", "assigned", "delay_line")),
        *(
            f"counting:{x}"
            for x in (
                "every_fourth",
                "ring_buffer",
                "index_arithmetic",
                "choices",
                "top_three",
                "branching",
                "unchanged",
            )
        ),
    ],
)
def test_state_counters_and_indices(build, model, quantizer):
    report = build(model, standalone(), quantizer=quantizer)
    assert (report.passed, status(report, "firmware-mismatch")) == (True, "passed")
    if quantizer == "none":
        assert sqnr_on_new_inputs(report, model) > 100
    Path("main.c").write_text('#include "model_api.h"\nint main(void) { return model_init() || model_self_test(); }\n')
    run_on_the_host(
        "main.c", Path(report.folder), "model", *WARNINGS, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    )


@pytest.mark.slow
def test_what_has_no_kernel_is_refused_by_its_layer(build):
    with pytest.raises(qpipe.StageError, match=r'\.py:\d+: .*cummax in module "rank" needs the operator cummax'):
        build("counting:running_maximum", standalone())


@pytest.mark.slow
def test_indices_of_64_bits_can_be_sliced(build):
    report = build("counting:every_other_class", standalone())
    assert (report.passed, status(report, "firmware-mismatch")) == (True, "passed")


def test_methods_share_state(build):
    methods = {"prime": method(1, 16), "peek": {}, "fade": None}
    report = build("stateful:primed", standalone(), methods=methods)
    assert not report.findings
    module, _ = zoo("stateful").primed()
    torch.manual_seed(5)
    widths = {"forward": [8], "prime": [16]}
    order = ["peek", "forward", "prime", "forward", "forward", "peek", "fade", "peek", "prime", "forward"]
    calls = [(name, [torch.randn(1, width) for width in widths.get(name, [])]) for name in order]
    with torch.no_grad():
        expected = [x for name, inputs in calls if (x := getattr(module, name)(*inputs)) is not None]
    assert decibels(torch.cat(expected).numpy().ravel(), called_from_c(report, calls)) > 24


@pytest.mark.slow
def test_methods_share_weights_and_run_by_name(build, cli):
    report = build("stateful:autoencoder", standalone(), methods=both(), quantizer={"io": "int8"})
    assert Path(report.folder, "model_program.h").read_text().count("_weights[") == 5
    np.save("new.npy", samples := np.random.default_rng(1).standard_normal((16, 1, 16), np.float32))
    (actual,) = cli("run", report.folder, "new.npy", "--method", "decode", "--json").json["outputs"].values()
    expected = zoo("stateful").autoencoder()[0].decode(torch.from_numpy(samples)).detach().numpy()
    assert decibels(expected, np.array(actual)) > 24
    parts = [report.methods[name].metrics["instructions"] for name in ("encode", "decode")]
    assert sum(parts) == pytest.approx(report.metrics["instructions"], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("io", ["int8", "float"])
def test_outputs_are_fed_back(build, io):
    frames = noise("steps.npy", 4, 30, 1, 8)[0]
    keys = {"data": {"calibration": "steps.npy"}, "interface": TIED, "quantizer": {"io": io}}
    report = build("stateful:passed_state", standalone(), **keys)
    assert not report.findings
    steps = [("forward", [frame]) for frame in frames]
    first, again = called_from_c(report, [*steps, (None, []), *steps]).reshape(2, 30, 36)
    module, state, expected = zoo("stateful").passed_state()[0], [torch.zeros(1, 16)] * 2, []
    for frame in frames:
        result, *state = module(torch.from_numpy(frame), *state)
        expected.append(result.detach().numpy()[0])
    assert np.array_equal(first, again)
    assert decibels(np.array(expected), first[:, :4]) > 24


@pytest.mark.slow
def test_users_text_stays_text(build):
    report = build("faults:named_like_html", standalone(), name="7 * größe")
    output("cc", "-std=c99", *WARNINGS, "-c", *Path(report.folder).glob("*.c"))
