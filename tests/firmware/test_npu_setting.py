"""Firmware that is configured for another NPU, system or memory mode stops with qpipe's message."""

from pathlib import Path

import pytest

from qpipe.c_api import literals
from tests.firmware.toolchain import CORES, HEADERS, HERE, OUT, STRICT, WARNINGS, output, run_on_the_host, tool
from tests.support import slow

RUNNER = "-DET_ARM_BAREMETAL_SCRATCH_TEMP_ALLOCATOR_POOL_SIZE=0x200000"
POOL = "-DET_ARM_BAREMETAL_FAST_SCRATCH_TEMP_ALLOCATOR_POOL_SIZE"
U55, U65 = "ethos-u55-128", "ethos-u65-256"
STATED = "-DQPIPE_MEMORY_MODE=Shared_Sram -DQPIPE_SYSTEM_CONFIG=Ethos_U55_High_End_Embedded"
OTHERS = "-DETHOSU85", "-DETHOSU_MACS=256", "-DQPIPE_MEMORY_MODE=Sram_Only", "-DQPIPE_SYSTEM_CONFIG=X", f"{POOL}=1"


@pytest.mark.parametrize(
    ("target", "right", "wrong"),
    [
        (U55, f"-DETHOSU55 -DETHOSU_MACS=128 {STATED}", OTHERS),
        slow(U65, f"-DETHOSU65 {POOL}=0x60000", ["-DETHOSU65", f"{POOL}=16"]),
    ],
)
def test_the_headers_refuse(build, target, right, wrong):
    build(target=target, outputs=["c-array", "model-pte-header"])
    for file in ("model.c", "model_pte.h"):
        command = "cc", *STRICT, "-fsyntax-only", "-x", "c", OUT / file, RUNNER
        output(*command, "-Wundef", *right.split())
        for flag in wrong:
            assert "qpipe: model was built for" in tool(*command, flag).stderr


def configure(settings, use="target_link_libraries(app PRIVATE qpipe::model)"):
    Path("main.c").touch()
    Path("CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.19)\nproject(app C)\ninclude({OUT}/model.cmake)\n"
        + "".join(f"set({name} {value})\n" for name, value in settings.items())
        + f"add_executable(app main.c)\n{use}\n"
    )
    return " ".join(tool("cmake", "-S", ".", "-B", "cmake").stderr.split())


@pytest.mark.slow
def test_cmake_refuses(build):
    build(target=U55, outputs=["c-array"])
    right = {
        "ETHOSU_TARGET_NPU_CONFIG": U55,
        "SYSTEM_CONFIG": "Ethos_U55_High_End_Embedded",
        "MEMORY_MODE": "shared_sram",
    }
    assert "was built for" not in configure(right)
    assert "was built for" not in configure(right | {"MEMORY_MODE": "Other", "QPIPE_MEMORY_MODE": "Shared_Sram"})
    assert "Set QPIPE_MEMORY_MODE to what the firmware has" in configure({})
    for name in right:
        assert f"and {name} is Other. Change that" in configure(right | {name: "Other"})
    other = {"MEMORY_MODE": "Other"}
    assert "and MEMORY_MODE is Other" in configure(other, "target_sources(app PRIVATE ${MODEL_SOURCES})")
    assert configure(other, use="") == ""


@pytest.mark.slow
def test_init_refuses_too_little_fast_scratch(build):
    build(target=U65, outputs=["c-api"])
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_api.h"\n'
        "static unsigned char sram[MODEL_NPU_FAST_SCRATCH_SIZE];\n"
        "unsigned char* ethosu_fast_scratch;\nsize_t ethosu_fast_scratch_size = sizeof(sram);\n"
        "int main(void) {\n  puts(model_message(model_init()));\n"
        "  ethosu_fast_scratch = sram;\n  puts(model_message(model_init()));\n"
        "  --ethosu_fast_scratch_size;\n  return model_init() != MODEL_ERROR_FAST_SCRATCH;\n}\n"
    )
    without, enough = run_on_the_host("main.c").splitlines()
    assert without.startswith("qpipe: model was built for Dedicated_Sram_384KB, and needs")
    assert enough == "ok"


@pytest.mark.parametrize("flags", [slow(["-O2"]), slow(["-DRTOS", "-DONE_RANGE"])])
def test_init_does_not_wait_for_a_driver_and_minds_the_cache(build, flags):
    build(target=U55, outputs=["c-api"])
    lines = run_on_the_host(HERE / "driver" / "firmware.c", OUT, "model", f"-I{HERE}/driver", *flags).splitlines()
    early = [] if "-DRTOS" in flags else ["too early: -3"]
    assert lines == [*early, "init: 0", "clean: 1", "half a line: -2", "whole lines: 0"]


@pytest.mark.slow
def test_the_hooks_for_the_data_cache_give_way_to_the_firmwares_own(build):
    build(target=U55, outputs=["c-api"])
    flags = *HEADERS, *WARNINGS, *CORES["cortex-m55"], "-O2", f"-I{HERE}/driver"
    output("arm-none-eabi-g++", *flags, "-c", OUT / "model_api.cpp")
    symbols = output("arm-none-eabi-nm", "model_api.o")
    assert all(f" W ethosu_{hook}\n" in symbols for hook in ("flush_dcache", "invalidate_dcache", "mutex_lock"))


def test_zephyr_has_to_manage_its_data_cache(build):
    build(target=U55, outputs=["c-array"])
    command = "cc", "-fsyntax-only", OUT / "model.c", "-DCONFIG_ETHOS_U", "-DCONFIG_CPU_CORTEX_M"
    assert "Set CONFIG_CACHE_MANAGEMENT=y" in tool(*command, "-DCONFIG_DCACHE").stderr
    output(*command, "-DCONFIG_DCACHE", "-DCONFIG_CACHE_MANAGEMENT")
    output(*command)


def test_the_name_of_a_section_of_vela_stays_text():
    name = 'a"b\\${c}@d@*/??/é1'
    Path("main.c").write_text(f'#include <stdio.h>\nint main(void) {{ puts("{literals.c_text(name)}"); }}\n')
    Path("show.cmake").write_text(f'message("{literals.cmake_text(name)}")\n')
    output("cc", "-std=c99", *STRICT, "main.c", "-o", "main")
    assert [output("./main"), tool("cmake", "-P", "show.cmake").stderr] == [f"{name}\n"] * 2
