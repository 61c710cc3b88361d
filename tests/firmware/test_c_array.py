"""The generated C and CMake, through the real compilers."""

import re
from pathlib import Path

import pytest

import qpipe
from tests.firmware.toolchain import CORES, OUT, STRICT, tool


@pytest.mark.slow
@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize(("target", "core"), [*((core, core) for core in CORES), ("ethos-u55-128", "cortex-m55")])
def test_it_compiles_for_its_own_instruction_set_only(build, target, core, language):
    report = build(
        target=target, outputs=["c-array", "model-pte-header"], firmware={"section": ".model", "alignment": 64}
    )
    for source, symbol in (("model.c", "model_pte"), ("model_pte.h", None)):
        for compiled_for, flags in CORES.items():
            result = tool("arm-none-eabi-gcc", *STRICT, "-c", *flags, "-x", language, OUT / source, "-o", "model.o")
            assert (result.returncode == 0) == (compiled_for == core), result.stderr
            assert ("qpipe: model was built for the" in result.stderr) == (compiled_for != core)
            if compiled_for == core and (symbol or language == "c"):
                tool("arm-none-eabi-objcopy", "-O", "binary", "-j", ".model", "model.o", "model.bin")
                assert Path("model.bin").read_bytes() == Path(report.pte.path).read_bytes()
                assert re.search(r"\.model .* 2\*\*6", tool("arm-none-eabi-objdump", "-h", "model.o").stdout)
                assert " R model_pte" in tool("arm-none-eabi-nm", "model.o").stdout


@pytest.mark.slow
def test_the_header_holds_what_the_report_does(build):
    report = build(target="ethos-u65-256", quantizer={"io": "int8"}, outputs=["c-array"])
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model.h"\nint main(void) {\n'
        "  int shape[] = MODEL_INPUT_0_SHAPE;\n  model_output_0_t code = -1;\n"
        '  printf("%d %d %.9g %d %u %u %u", shape[1], code, MODEL_OUTPUT_0_SCALE, MODEL_INPUT_0_ZERO_POINT,\n'
        "         MODEL_ARENA_SIZE, MODEL_NPU_SCRATCH_SIZE, MODEL_NPU_FAST_SCRATCH_SIZE);\n}\n"
    )
    assert tool("cc", "main.c", OUT / "model.c", f"-I{OUT}", "-o", "main").returncode == 0
    memory = [report.metrics[f"{name}_bytes"] for name in ("arena", "npu_scratch", "npu_fast_scratch")]
    expected = [3, -1, pytest.approx(report.outputs[0].scale), report.inputs[0].zero_point, *memory]
    assert list(map(float, tool("./main").stdout.split())) == expected


def test_cmake_reads_the_operators_from_the_file(build):
    report = build(outputs=["c-array"])
    Path("read.cmake").write_text(
        f'set(EXECUTORCH_SELECT_OPS_LIST "aten::add.out")\ninclude({OUT}/model.cmake)\n'
        'message("${EXECUTORCH_SELECT_OPS_LIST} ${MODEL_KERNEL_LIBRARIES}")\n'
    )
    operators, libraries = tool("cmake", "-P", "read.cmake").stderr.split()
    assert (set(operators.split(",")), libraries) == ({"aten::add.out", *report.operators}, "cortex_m_kernels")


@pytest.mark.parametrize("name", ['9"); #include <evil> *${x}', "größe-v1.2", "int"])
def test_a_name_cannot_inject_code(spec, name):
    report = qpipe.build(spec(name=name, outputs=["c-array"]), out="out")
    (source,) = (file for file in report.files if file.endswith(".c"))
    assert tool("cc", *STRICT, "-c", f"out/{source}").returncode == 0
    assert tool("cmake", "-P", f"out/{source.removesuffix('.c')}.cmake").returncode == 0


def test_a_rejected_build_gets_no_firmware(build):
    assert build("cases:relu_after_view", fixes="none", outputs=["c-array"]).files == [
        "model.pte",
        "build.log",
        "report.json",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ethos-u55-128", "cortex-m55", "xnnpack"])
def test_upstream_reads_the_bundle_and_the_etrecord(build, target):
    from executorch.devtools.bundled_program.serialize import deserialize_from_flatbuffer_to_bundled_program
    from executorch.devtools.etrecord import parse_etrecord

    plain = build(target=target).pte
    report = build(target=target, outputs=["bundled", "etrecord"])
    bundle = deserialize_from_flatbuffer_to_bundled_program((OUT / "model.bpte").read_bytes())
    assert report.pte == plain
    assert bytes(bundle.program) == Path(plain.path).read_bytes()
    assert [len(case.expected_outputs) for case in bundle.method_test_suites[0].test_cases] == [1, 1, 1]
    assert parse_etrecord(str(OUT / "model.etrecord")).edge_dialect_program.graph.nodes
    if target == "xnnpack":  # the one that the wheel's own runner can execute
        from executorch.extension.pybindings import portable_lib

        module = portable_lib._load_bundled_program_from_buffer((OUT / "model.bpte").read_bytes())
        module.verify_result_with_bundled_expected_output("forward", 0)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("stdint", "stdint_model.h"),
        ("features", "features_model.h"),
        ("math", "math.h"),
        ("model_pte", "model_pte_model.h"),
    ],
)
def test_a_name_that_another_header_has(spec, name, header):
    qpipe.build(spec(name=name, outputs=["c-array", "model-pte-header"]), out="out")
    Path("main.c").write_text(f'#include <math.h>\n#include "{header}"\nint f(void) {{ return sin({name}_pte[0]); }}\n')
    assert [tool("cc", *STRICT, "-c", "-Iout", source).stderr for source in ("main.c", f"out/{name}.c")] == ["", ""]
