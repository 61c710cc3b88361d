"""The generated C interface, compiled and run against the headers and the runtime in ExecuTorch's wheel."""

import re
import zlib
from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe.c_api import literals
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte
from tests.firmware.toolchain import (
    CORES,
    HEADERS,
    HERE,
    OUT,
    RUNTIME,
    STRICT,
    WARNINGS,
    XNNPACK,
    output,
    run_on_the_host,
)
from tests.support import run, zoo

pytestmark = pytest.mark.slow

API = OUT / "model_api.cpp"
DAMAGED, WRONG_OUTPUT = -5, -6
STATUSES = """\
model_run(): -1
model_init(): 0
model_self_test(): 0
run_all(results): 0
model_reset(): 0
run_all(results): 0
init_with(0, 0): 0
run_all(results): 0
init_with(1, 0): -2
init_with(0, 1): -2
model_input_0() == NULL: 1
"""


def self_test():
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_api.h"\n'
        'int main(void) { return model_init() || printf("%d", model_self_test()) < 0; }\n'
    )
    return int(run_on_the_host("main.c"))


@pytest.mark.parametrize(
    ("model", "target", "io"),
    [
        ("cases:plain_cnn", "cortex-m55", "float"),
        ("cases:plain_cnn", "ethos-u65-256", "uint8"),
        ("cases:plain_cnn", "ethos-u85-128", "int16"),
        ("cases:plain_cnn", "xnnpack", "float"),
        ("cases:running_state", "cortex-m4", "int8"),
        ("faults:every_kind_of_value", "portable", None),
    ],
)
def test_it_gives_what_qpipe_run_does(build, model, target, io):
    quantizer = {"io": io, "scheme": "a16w8" if io == "int16" else "a8w8"} if io else "none"
    report = build(model, target, quantizer=quantizer, outputs=["c-api"])
    samples = np.stack([x for (x,) in zoo("samples").like(model, 4, seed=3)])
    samples[-1] *= 100  # past the range
    if scale := report.inputs[0].scale:
        samples[-2] = (np.round(samples[-2] / scale) + 0.5) * scale  # on ties
    samples.tofile("inputs.bin")
    assert run_on_the_host(HERE / "caller.c") == STATUSES
    expected = run(report, [samples])[0].ravel()
    np.testing.assert_array_equal(np.fromfile("outputs.bin", np.float32), np.tile(expected, 3))


def test_with_an_overlay_the_arena_lies_in_the_temporary_memory(build):
    firmware = {"overlay": True, "constant_methods": False, "arena_section": ".dtcm", "temp_section": ".bss.npu"}
    report = build(target="ethos-u55-128", quantizer={"io": "int8"}, outputs=["c-api"], firmware=firmware)
    output("arm-none-eabi-g++", *HEADERS, *WARNINGS, *CORES["cortex-m55"], "-c", API)
    sizes = dict(re.findall(r"^(\.\S+) +(\d+)", output("arm-none-eabi-size", "-A", "model_api.o"), re.MULTILINE))
    assert 0 <= int(sizes[".bss.npu"]) - report.metrics["npu_scratch_bytes"] < 32
    assert 0 <= int(sizes[".dtcm"]) + int(sizes[".bss.npu"]) - report.metrics["total_ram_bytes"] < 48
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_api.h"\n'
        "static __attribute__((aligned(32))) uint8_t method[MODEL_METHOD_ALLOCATOR_SIZE], temp[MODEL_TEMP_USED_SIZE];\n"
        "int main(void) {\n"
        "  const model_memory_t memory = {NULL, 0, method, sizeof(method), temp, sizeof(temp)};\n"
        "  if (model_init_with(&memory) || model_self_test()) return 1;\n"
        '  return printf("%d", (int)((uint8_t*)model_input_0() - temp)) < 0;\n'
        "}\n"
    )
    (partition,) = contents.describe(Pte(Path(report.pte.path).read_bytes())).delegates
    assert int(run_on_the_host("main.c")) == partition.inputs[0].offset


@pytest.mark.parametrize("target", ["cortex-m55", "portable"])
def test_the_self_test_fails_after_one_weight_is_changed(build, target):
    pte = Pte(Path(build(target=target, outputs=["c-api"]).pte.path).read_bytes())
    reads = [x for step in contents.describe(pte).main.instructions for x in step.reads if x.has_data]
    weight = [x for x in reads if len(x.shape) == 2][-1]
    stored = pte.constant(pte.program.execution_plan[0].values[weight.id].val)
    changed = bytearray(pte.data)
    values = np.frombuffer(stored[: weight.bytes], weight.dtype)
    largest = int(np.abs(values.astype(float)).argmax())
    changed[pte.data.index(stored) + (largest + 1) * values.itemsize - 1] ^= 0x80  # its sign

    def replace(file, old, new):
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    replace(OUT / "model.c", literals.byte_rows(pte.data), literals.byte_rows(bytes(changed)))
    if target == "cortex-m55":  # the same code checks the bytes on every target
        assert self_test() == DAMAGED
    # As if the bytes were whole and a kernel wrong.
    replace(API, f"{zlib.crc32(pte.data):#010x}", f"{zlib.crc32(changed):#010x}")
    assert self_test() == WRONG_OUTPUT


@pytest.mark.parametrize(
    ("model", "target", "is_exact"),
    [
        ("cases:plain_cnn", "cortex-m55", True),
        ("cases:plain_cnn", "ethos-u55-128", True),
        ("cases:plain_cnn", "xnnpack", False),
        ("cases:softmax_cat", "cortex-m55", True),
    ],
)
def test_the_self_test_allows_steps_only_where_a_device_may_round_otherwise(build, model, target, is_exact):
    build(model, target, quantizer={"io": "int8"}, outputs=["c-api"])
    tolerance = float(re.search(r"OUTPUT_0_ELEMENTS, (\S+)f, stored", API.read_text())[1])
    assert tolerance < 1 if is_exact else 1 < tolerance < 16


@pytest.mark.parametrize(("target", "core"), [*((core, core) for core in CORES), ("ethos-u65-256", "cortex-m55")])
def test_it_cross_compiles_and_takes_no_heap(build, target, core):
    sections = {"arena_section": ".dtcm", "temp_section": ".bss.npu"}
    report = build(target=target, quantizer={"io": "int8"}, outputs=["c-api"], firmware=sections)
    output("arm-none-eabi-gcc", "-std=c99", *STRICT, *CORES[core], "-fsyntax-only", "-x", "c", OUT / "model_api.h")
    for flags in (["-O0"], ["-Os", "-fno-exceptions", "-fno-rtti", "-DET_LOG_ENABLED=0"]):
        output(
            "arm-none-eabi-g++", *HEADERS, *WARNINGS, "-Wshadow", "-Wdouble-promotion", *CORES[core], *flags, "-c", API
        )
    needed = output("arm-none-eabi-nm", "--undefined-only", "--demangle", "model_api.o")
    assert not re.search(r"alloc$|operator new|__cxa_|__aeabi_atexit", needed, re.MULTILINE)
    sizes = dict(re.findall(r"^(\.\S+) +(\d+)", output("arm-none-eabi-size", "-A", "model_api.o"), re.MULTILINE))
    assert ".init_array" not in sizes
    stated = report.metrics["total_ram_bytes"] - report.metrics.get("npu_fast_scratch_bytes", 0)
    assert 0 <= int(sizes[".dtcm"]) + int(sizes[".bss.npu"]) - stated < 48  # each is padded


def test_the_linker_drops_the_self_test_and_the_static_memory_if_they_are_unused(build):
    build(target="xnnpack", outputs=["c-api"])
    output("c++", *HEADERS, "-ffunction-sections", "-fdata-sections", "-c", API, "-x", "c", OUT / "model.c")

    def kept(call):
        Path("main.cpp").write_text(f'#include "{OUT}/model_api.h"\nint main() {{ return {call}; }}\n')
        output("c++", "main.cpp", "model_api.o", "model.o", "-Wl,--gc-sections", *RUNTIME, *XNNPACK, "-o", "main")
        return set(re.findall("kCalls|lasting", output("nm", "main")))

    assert kept("model_init_with(0) || model_run()") == set()
    assert kept("model_init() || model_self_test()") == {"kCalls", "lasting"}
    output("./main")


@pytest.mark.parametrize("name", ['9"); #include <evil> *${x}', "string", "time", "stdint", "stddef", "x"])
def test_any_name_compiles(spec, name):
    report = qpipe.build(spec(name=name, outputs=["c-api"]), out="out")
    (source,) = (file for file in report.files if file.endswith(".cpp"))
    output("c++", *HEADERS, *WARNINGS, "-Iout", "-fsyntax-only", f"out/{source}")


def test_without_verification_or_a_compiler_there_is_no_self_test(spec, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        result = cli("build", spec(verify="off", outputs=["c-api"]))
    assert result.status == 0
    assert "no self-test, because running the program needs a C++ compiler" in result.err
    assert "model_self_test" not in (OUT / "model_api.h").read_text()
    output("c++", *HEADERS, *WARNINGS, "-fsyntax-only", API)
