"""A standalone program for an Ethos-U gives the codes of its .pte, and uses Arm's driver as that wants to be used."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import unicorn

import qpipe
from qpipe.worker.backends.ethos_u.driver import EthosUDriver
from qpipe.worker.backends.standalone.device import linking
from qpipe.worker.backends.standalone.device.cpus import CPUS
from qpipe.worker.backends.standalone.device.on_unicorn import Unicorn
from tests.firmware.toolchain import output, tool
from tests.standalone.support import WARNINGS, needs_qemu, standalone
from tests.support import ROOT, finding, run, slow, status, zoo

pytestmark = needs_qemu
U55 = "ethos-u55-128"
INT8 = {"quantizer": {"io": "int8"}}
FLOAT_LAYER = {"quantizer": {"io": "int8", "overrides": [{"op": "max_pool2d", "scheme": "float"}]}}
FIRMWARE = """
#include <ethosu_driver.h>
#include <stdio.h>
#include <stdlib.h>
#include "model_api.h"

static struct ethosu_driver npu, *registered;
static int is_reserved, answer;

__attribute__((weak)) int ethosu_mutex_lock(void* mutex) { return mutex != NULL; }
struct ethosu_driver* ethosu_reserve_driver(void) {
  if (!registered || is_reserved++) abort(); /* where an old driver waits for ever */
  return registered;
}
void ethosu_release_driver(struct ethosu_driver* driver) { is_reserved -= driver == registered; }
void ethosu_get_hw_info(struct ethosu_driver* driver, struct ethosu_hw_info* found) {
  found->cfg.macs_per_cc = driver->log2_macs;
}
int ethosu_invoke_v3(struct ethosu_driver* driver, const void* payload, int size, uint64_t* addresses,
    const size_t* sizes, int count, void* argument) {
  const int is_whole = driver && payload && size && addresses && count == 3 && !argument;
  return is_whole && sizes[2] <= npu.fast_memory_size ? answer : -1;
}

static void with(uint32_t log2_macs, size_t fast_bytes) {
  int (*volatile lock)(void*) = ethosu_mutex_lock;
  lock(NULL);
  npu = (struct ethosu_driver){fast_bytes ? 0x1000u : 0u, fast_bytes, log2_macs};
  registered = &npu;
  printf("%d ", model_init());
  printf("%d ", model_run());
}

int main(void) {
  printf("%d ", model_init());
  with(9, MODEL_NPU_FAST_SCRATCH_SIZE);
  with(8, 0);
  with(8, MODEL_NPU_FAST_SCRATCH_SIZE - 1);
  with(8, MODEL_NPU_FAST_SCRATCH_SIZE);
  answer = -1;
  printf("%d", model_run());
  return is_reserved;
}
"""


def codes(report, model):
    file, _, name = model.partition(":")
    (example,) = getattr(zoo(file), name)()[1]
    return run(report, [torch.randn(6, *example.shape, generator=torch.manual_seed(0))])


@pytest.mark.parametrize(
    ("model", "target", "keys", "partitions"),
    [
        ("cases:plain_cnn", {"name": U55}, FLOAT_LAYER, 2),
        slow("cases:plain_cnn", {"name": U55}, INT8, 1),
        slow("cases:plain_cnn", {"name": U55, "cpu": "cortex-m33", "memory_mode": "Sram_Only"}, {}, 1),
        slow("cases:boxes_and_scores", {"name": "ethos-u65-256"}, {"firmware": {"weights": "separate"}}, 1),
        slow(
            "optimizable:around_the_cpu",
            {"name": "ethos-u85-256"},
            {"partitioner": {"keep_on_cpu": [{"op": "sigmoid"}]}},
            2,
        ),
    ],
)
def test_it_gives_the_codes_of_its_pte(build, model, target, keys, partitions):
    report = build(model, target | {"runtime": "standalone"}, **keys)
    assert (report.findings, report.pte, report.metrics["delegates"]) == ([], None, partitions)
    assert {status(report, name) for name in ("firmware-mismatch", "npu-mismatch", "memory-plan")} == {"passed"}
    assert not list(Path(report.folder).glob("*.cpp"))
    own = codes(report, model)
    pte = build(model, target, **{key: x for key, x in keys.items() if key != "firmware"})
    assert all(np.array_equal(*pair) for pair in zip(own, codes(pte, model), strict=True))
    assert report.metrics["flash_bytes"] < pte.metrics["flash_bytes"] / 2
    assert report.metrics["ram_bytes"] <= pte.metrics["ram_bytes"] + 32


@pytest.mark.slow
def test_inputs_and_outputs_lie_in_the_scratch_and_the_cache_is_kept_in_step(build):
    metrics = (report := build(target=standalone(U55), **INT8)).metrics
    assert metrics["arena_bytes"] == pytest.approx(metrics["npu_scratch_bytes"], abs=31)
    sources = [
        *Path(report.folder).absolute().glob("*.c"),
        *EthosUDriver.folder.glob("*.c"),
        f"-I{EthosUDriver.folder}",
    ]
    image = linking.link(sources, cpu := CPUS["cortex-m7"], None, ["model_init", "model_run"], "model")
    with Unicorn(image, cpu, 10**6) as core:
        core.attach(EthosUDriver())
        lines = []
        core.write(0xE000ED14, (1 << 16).to_bytes(4, "little"))  # the data cache is on
        core._engine.hook_add(
            unicorn.UC_HOOK_MEM_WRITE, lambda *x: lines.append(x[4]), begin=0xE000EF70, end=0xE000EF70
        )
        assert core.call("model_init") == 0
        assert set(range(image.constants.address, image.constants.address + image.constants.size - 32, 32)) <= set(
            lines
        )
        lines.clear()
        assert core.call("model_run") == 0
        assert lines == 2 * list(range(image.arena.address, image.arena.address + metrics["npu_scratch_bytes"], 32))
    assert metrics["instructions"] < 400  # so nothing is copied


@pytest.mark.slow
def test_init_checks_the_npu_and_run_reports_its_failure(build):
    folder = Path(build(target=standalone("ethos-u65-256"), **INT8).folder)
    Path("driver.c").write_text(FIRMWARE)
    flags = *WARNINGS, f"-I{folder}", f"-I{EthosUDriver.folder}"
    output("cc", "-std=c99", *flags, *folder.glob("*.c"), "driver.c", "-o", "main")
    assert output("./main").split() == ["-3", "-3", "-1", "-4", "-1", "-4", "-1", "0", "0", "-3"]
    for wrong in ("-DETHOSU55", "-DETHOSU_MACS=512", "-DQPIPE_MEMORY_MODE=Sram_Only"):
        assert "qpipe: model was built for" in tool("cc", *flags, wrong, "-fsyntax-only", folder / "model_npu.c").stderr
    core = "-mcpu=cortex-m55", "-mfloat-abi=hard", "-std=c99", "-O2"
    output("arm-none-eabi-gcc", *core, *flags, "-c", *folder.glob("*.c"))


@pytest.mark.slow
def test_state_outlasts_the_npus_scratch(build):
    report = build("stateful:window", standalone(U55), checks={"cpu-fallback": "off"})
    assert (report.passed, status(report, "firmware-mismatch"), status(report, "memory-plan")) == (
        True,
        "passed",
        "passed",
    )


@pytest.mark.slow
def test_a_layer_that_falls_back_is_reported_and_trace_has_the_npus_cycles(spec, cli):
    path = spec("layers:embedding", standalone(U55, clock="100MHz"))
    assert qpipe.build(path).passed
    layers = cli("trace", path, "--json").json["layers"]
    assert any(x["cycles"] for x in layers if x["runs_on"] == "npu")
    assert "npu" in cli("trace", path).out
    report = qpipe.build(spec("layers:conv3d", standalone(U55), fixes={"auto": False}))
    assert "on the CPU" in finding(report, "cpu-fallback").message


@pytest.mark.slow
def test_a_wrong_slot_fails_the_build(spec):
    copy = shutil.copytree(ROOT / "qpipe", Path("checkout/qpipe"))
    source = copy / "worker/backends/standalone/kernels/npu.py"
    source.write_text(
        source.read_text().replace(
            "kernel.parameter('offset', offset)", "kernel.parameter('offset', offset + is_input)"
        )
    )
    command = "env", f"PYTHONPATH={copy.parent.absolute()}", sys.executable, "-m", "qpipe", "build"
    result = tool(*command, spec(target=standalone(U55), **INT8))
    assert (result.returncode, "other results than its command stream" in result.stdout) == (1, True)
