"""Every target, and every setting that a backend has to pass on."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import qpipe
from qpipe.targets.vgf import Vulkan
from tests.support import QPIPE, ROOT, fired, needed, slow, sqnr_on_new_inputs, status, zoo_spec

U55 = "ethos-u55-128"


@pytest.mark.parametrize(
    "target",
    [
        U55,
        slow("ethos-u55-32"),
        slow("ethos-u65-256"),
        slow("ethos-u85-2048"),
        "cortex-m55",
        slow("cortex-m0"),
        slow("cortex-m33"),
        slow("cortex-m85"),
        "tosa-1.0+int",
        slow("tosa-1.0+fp"),
        "vgf",
        "xnnpack",
        "portable",
    ],
)
def test_digits_keep_their_accuracy(digits, target):
    report = qpipe.build(digits, set={"target": target})
    assert not report.findings
    assert report.metrics["top1"] >= report.metrics["float_top1"] - 0.01 >= 0.97
    assert [stage.name for stage in report.stages] == ["export", "quantize", "lower", "serialize", "verify"]
    assert (report.metrics["npu_cycles"] is not None) == target.startswith("ethos")
    assert Path("build/digits/delegates/0.tosa").exists() == target.startswith(("ethos", "tosa", "vgf"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "io"),
    [
        (U55, "int8"),
        (U55, "uint8"),
        (U55, "int16"),
        ("cortex-m4", "int8"),
        ("tosa-1.0+int+fp", "int8"),
        ("xnnpack", "int8"),
    ],
)
def test_quantized_io(digits, target, io):
    report = qpipe.build(digits, set={"target": target, "quantizer.io": io})
    assert not report.findings
    assert [port.dtype for port in (*report.inputs, *report.outputs)] == [io, io]
    assert report.metrics["top1"] >= 0.98
    if target.startswith("ethos"):
        assert report.operators == {}


@pytest.mark.slow
def test_schemes_rank_by_their_bits(build):
    sqnr = [build(target=U55, quantizer=scheme).metrics["sqnr_db"] for scheme in ("a8w4", "a8w8", "a16w8")]
    assert 15 < sqnr[0] < sqnr[1] - 8 < sqnr[2] - 12


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, "cortex-m55", "xnnpack"])
def test_each_quantizer_setting_reaches_the_bytes(build, target):
    data = zoo_spec("cases:plain_cnn", target)["data"]
    data["calibration"]["args"]["count"] = 200  # enough values for a percentile to drop some
    variants = [
        {},
        {"observer": "minmax"},
        {"observer": "percentile"},
        {"per_channel": False},
        {"overrides": [{"type": "Conv2d", "scheme": "float"}]},
    ]
    reports = [build(target=target, quantizer=variant, data=data) for variant in variants]
    assert len({report.pte.sha256 for report in reports}) == len(variants)
    assert all(report.passed and report.metrics["sqnr_db"] > 30 for report in reports)


@pytest.mark.slow
def test_the_last_override_wins(build):
    def bytes_with(*rules):
        return build(target=U55, quantizer={"overrides": list(rules)}).pte.sha256

    everything, head = {"module": "*", "scheme": "a16w8"}, {"module": "4", "scheme": "a8w8"}
    assert bytes_with(head, everything) == bytes_with(everything) != bytes_with(everything, head)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "rule", "kernel"),
    [
        (U55, {"op": "convolution"}, "convolution"),
        (U55, {"module": "2"}, "max_pool2d"),
        ("xnnpack", {"op": "linear"}, "addmm"),
    ],
)
def test_keep_on_cpu(build, target, rule, kernel):
    report = build(target=target, partitioner={"keep_on_cpu": [rule]})
    assert any(kernel in op for op in report.operators)
    assert report.passed
    assert not any(kernel in found.message for found in report.findings)


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"quantizer": {"overrides": [{"type": "Conv2D", "scheme": "float"}]}}, "Conv2d"),
        ({"partitioner": {"keep_on_cpu": [{"op": "rellu"}]}}, "relu"),
    ],
)
def test_a_rule_that_matches_nothing_is_a_located_error(build, keys, hint):
    with pytest.raises(qpipe.UsageError, match="matches nothing") as failure:
        build(target=U55, **keys)
    assert hint in failure.value.hint
    assert failure.value.location.file == "model.yaml"


@pytest.mark.slow
def test_estimates_are_summed_over_partitions(build):
    report = build("faults:two_partitions", U55, partitioner={"keep_on_cpu": [{"op": "softmax"}]})
    cycles = [delegate.estimate.cycles for delegate in report.delegates]
    assert (len(cycles), report.metrics["npu_cycles"]) == (2, sum(cycles))
    assert {"delegates/0.tosa", "delegates/1.tosa"} < set(report.files)


@pytest.mark.slow
def test_fast_scratch_counts_as_ram(digits):
    metrics = qpipe.build(digits, set={"target": "ethos-u65-256"}).metrics
    assert metrics["npu_fast_scratch_bytes"] > 0
    assert (
        metrics["ram_bytes"]
        == metrics["arena_bytes"] + metrics["npu_scratch_bytes"] + metrics["npu_fast_scratch_bytes"]
    )


@pytest.mark.slow
def test_own_vela_ini_and_flags_in_paths_with_spaces(build, tmp_path, monkeypatch, own_cache):
    (folder := tmp_path / "my böard").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    (folder / "my vela.ini").write_text(
        "[System_Config.Slow]\ncore_clock=1e8\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        "Sram_clock_scale=1.0\nOffChipFlash_clock_scale=0.01\n"
        "[Memory_Mode.Mine]\nconst_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\n"
    )
    target = {
        "name": U55,
        "vela_config": "my böard/my vela.ini",
        "system_config": "slow",
        "memory_mode": "Mine",
        "vela_flags": ["--disable-chaining"],
    }
    report = build(target=target)
    assert report.metrics["npu_cycles"] > 2 * build(target=U55).metrics["npu_cycles"]
    assert b"--disable-chaining" in (data := Path(build(target=target).pte.path).read_bytes())
    assert str(tmp_path).encode() not in data
    with pytest.raises(qpipe.UsageError, match="Vela refuses its flags"):
        build(target={"name": U55, "vela_flags": ["--no-such-flag"]})


@pytest.mark.slow
def test_vgf_without_a_driver_gives_the_same_outputs(build, monkeypatch):
    if not Vulkan().is_available():
        pytest.skip("there is no Vulkan driver; install mesa-vulkan-drivers")
    native = build(target="vgf")
    monkeypatch.setenv("VK_ICD_FILENAMES", "")
    through_tosa = build(target="vgf")
    assert "on Vulkan" in native.provenance["sqnr_db"]
    assert "no Vulkan driver" in through_tosa.provenance["sqnr_db"]
    assert native.metrics == through_tosa.metrics


@pytest.mark.slow
def test_without_a_compiler(cli, spec, own_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = cli("build", spec())
    assert result.status == 3
    assert "apt install g++" in result.err
    assert "verify: off" in result.err
    unverified = qpipe.build(spec(verify="off", outputs="html"))
    assert "no layers" not in Path(unverified.folder, "report.html").read_text()
    assert cli("trace", spec(target="ethos-u55-128", verify="off")).status == 0
    assert (unverified.passed, status(unverified, "lowering-mismatch"), unverified.metrics["sqnr_db"]) == (
        True,
        "skipped",
        None,
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ethos-u85-256", "cortex-m55", "portable"])
def test_integer_inputs_overwritten_inputs_and_dict_outputs(build, target):
    report = build("faults:rich_signature", target)
    assert not fired(report, "error")
    assert [(port.name, port.dtype) for port in report.outputs] == [("logits", "float32"), ("probabilities", "float32")]
    assert sqnr_on_new_inputs(report, "faults:rich_signature") > 24


def test_a_float_build_keeps_its_state(build):
    report = build("spellings:streaming_state", "portable")
    assert needed(report) == {"initial-state"}
    assert sqnr_on_new_inputs(report, "spellings:streaming_state") > 80


@pytest.mark.slow
def test_the_bytes_are_upstreams(digits):
    """A fresh process runs the plain flows, with no speed-up."""
    targets = [U55, "cortex-m55", "xnnpack"]
    subprocess.run(
        [sys.executable, ROOT / "tests/worker/upstream_flow.py", digits.parent, *targets],
        check=True,
        capture_output=True,
    )
    for target in targets:
        report = qpipe.build(digits, set={"target": target, "fixes": "none", "verify": "off"})
        assert Path(report.pte.path).read_bytes() == Path(f"{target}.pte").read_bytes(), target


@pytest.mark.slow
def test_where_fork_is_unsafe_each_job_starts_afresh():
    environment = os.environ | {"QPIPE_START_METHOD": "spawn", "QPIPE_CACHE_DIR": "cache"}
    result = subprocess.run(
        [*QPIPE, "inspect", ROOT / "tests/pte/linear_dsp_1.6.0_ok.pte"], capture_output=True, env=environment
    )
    assert b"quantized_linear" in result.stdout
