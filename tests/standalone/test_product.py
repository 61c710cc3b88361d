"""The figures of a standalone build are true, and the rest of qpipe works with it."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import qpipe
from qpipe.host import qemu
from tests.firmware.toolchain import output, run_on_the_host, tool
from tests.standalone.support import M4, M55, needs_qemu, standalone
from tests.support import ROOT, finding, fired, rerun, status

INT8 = {"quantizer": {"io": "int8"}}
FIGURES = ("flash_bytes", "total_ram_bytes", "stack_bytes", "instructions", "cpu_cycles", "latency_ms")
BOARD = ROOT / "recipes" / "standalone" / "board.c"
SELF_TEST = (
    '#include <stdio.h>\n#include "model_api.h"\nint main(void) { model_init(); printf("%d", model_self_test()); }\n'
)
TIMED = """
#include <stdint.h>
#include <stdio.h>
#include "model_api.h"

#define SYSTICK ((volatile uint32_t*)0xe000e010)

int main(void) {
  volatile uint32_t* top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int at = 1; at <= 1024; ++at) top[-at] = 0xdeadbeef;
  SYSTICK[1] = 0xffffff, SYSTICK[2] = 0, SYSTICK[0] = 5;
  uint32_t start = 0;
#ifndef EMPTY
  model_init();
  for (unsigned at = 0; at < MODEL_INPUT_0_BYTES; ++at) model_input_0()[at] = (int8_t)(at * 37);
  start = SYSTICK[2];
  model_run();
  start += (uint32_t)model_output_0()[0] & 1;
#endif
  const uint32_t ticks = (start - SYSTICK[2]) & 0xffffff;
  int depth = 1024;
  while (depth && top[-depth] == 0xdeadbeef) --depth;
  printf("%u %d", (unsigned)(40 * ticks), 4 * depth);
}
"""


def on_qemu(*sources):
    """Links with newlib as the recipe does, and gives what the firmware prints, its flash and its static RAM."""
    flags = "-mcpu=cortex-m4", "-O2", "-DNDEBUG", "-ffunction-sections", "-fdata-sections", "--specs=rdimon.specs"
    linker = "-Wl,--section-start=.vectors=0,--gc-sections,--undefined=vectors"
    output("arm-none-eabi-gcc", *flags, linker, "-Ibuild/model", BOARD, *sources, "-o", "main.elf")
    text, data, bss = map(int, output("arm-none-eabi-size", "main.elf").splitlines()[1].split()[:3])
    machine = "-machine", "mps2-an386", "-display", "none", "-semihosting", "-icount", "shift=0"
    return output(qemu.PROGRAM, *machine, "-kernel", "main.elf"), text + data, data + bss


@pytest.mark.slow
def test_the_figures_are_those_of_a_separate_link_and_run(build):
    tool("arm-none-eabi-gcc", "--version")
    report = build(target=standalone(), firmware={"compiler": "arm-none-eabi-gcc"}, **INT8)
    Path("main.c").write_text(TIMED)
    _, empty_flash, empty_ram = on_qemu("main.c", "-DEMPTY")
    printed, flash, ram = on_qemu("main.c", *Path(report.folder).glob("*.c"))
    instructions, stack = map(int, printed.split())
    separate = {
        "flash_bytes": flash - empty_flash,
        "total_ram_bytes": ram - empty_ram + stack,
        "instructions": instructions,
    }
    assert {name: report.metrics[name] for name in separate} == pytest.approx(separate, rel=0.1)
    assert "arm-none-eabi-gcc" in report.provenance["flash_bytes"]
    Path("main.c").write_text(SELF_TEST)
    assert on_qemu("main.c", *Path(report.folder).glob("*.c"))[0] == "0"


def test_budgets_take_every_figure_and_judge_a_cached_build(build):
    metrics = (report := build(target=standalone(clock="80 MHz"), **INT8)).metrics
    assert metrics["latency_ms"] == pytest.approx(metrics["cpu_cycles"] / 80e3)
    assert metrics["instructions"] < metrics["cpu_cycles"] < 2 * metrics["instructions"]
    assert [name for name in FIGURES if "estimate" in report.provenance[name]] == ["cpu_cycles", "latency_ms"]
    assert f"_TOTAL_RAM_BYTES {metrics['total_ram_bytes']}u" in Path(report.folder, "model.h").read_text()
    for excess in (0, 1):
        budget = {name.removesuffix("_bytes"): metrics[name] - excess for name in FIGURES[:-1] if "ram" not in name}
        budget["latency"] = f"{1000 * metrics['latency_ms'] + 1 - 2 * excess:.3f}us"
        judged = build(target=standalone(clock="80MHz"), checks={"budget": budget}, **INT8)
        assert ([x.check for x in judged.findings], rerun(judged)) == (["budget"] * 5 * excess, [])


@pytest.mark.slow
def test_a_budget_for_ram_gets_the_fastest_program_that_fits(build):
    def figures(**keys):
        report = build("optimizable:tall_residual", target=standalone(), **keys, **INT8)
        return report.passed, report.metrics["total_ram_bytes"], report.metrics["cpu_cycles"]

    (_, most, fastest), (_, least, slowest) = figures(), figures(goal="ram")
    assert least < 0.8 * most
    for budget in (most, (least + most) // 2, least):
        passed, ram, cycles = figures(checks={"budget": {"total_ram": budget}})
        assert passed and ram <= budget and fastest <= cycles <= slowest
    assert figures(checks={"budget": {"total_ram": least - 64}})[:2] == (False, least)


def test_executorch_gets_a_figure_for_flash_to_compare(build):
    report = build(
        target={"name": M4, "clock": "80MHz"}, checks={"budget": {"flash": "20KiB", "latency": "1s"}}, **INT8
    )
    assert report.metrics["flash_bytes"] > report.metrics["pte_bytes"] + 20_000
    assert [(x.severity, x.message.split()[-1]) for x in report.findings] == [
        ("error", "20,480"),
        ("warning", "latency"),
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": {"name": "xnnpack", "runtime": "standalone"}}, "xnnpack has no standalone runtime"),
        ({"target": standalone(clock=80)}, '"80" is not a frequency'),
        ({"target": standalone(clock="0MHz")}, "not a frequency"),
        ({"target": standalone(), "checks": {"budget": {"latency": "5ms"}}}, "needs the clock"),
        ({"target": standalone(clock="1GHz"), "checks": {"budget": {"latency": 5}}}, '"5" is not a time'),
        ({"target": standalone(), "outputs": ["bundled"]}, "bundled is for a .pte"),
        ({"target": standalone(), "verify": {"command": ["run", "{pte}", "{output}"]}}, "placeholders {sources}"),
        ({"target": standalone(), "firmware": {"compiler": "tools/gcc"}}, "does not exist"),
    ],
)
def test_a_spec_that_cannot_work(build, keys, message):
    with pytest.raises(qpipe.UsageError, match=re.escape(message)):
        build(**keys)


def test_a_compiler_that_is_not_installed_or_not_for_arm(build):
    with pytest.raises(qpipe.ToolError, match=r"model\.yaml:\d+.*cannot start the compiler no-such-gcc"):
        build(target=standalone(), firmware={"compiler": "no-such-gcc"}, **INT8)
    with pytest.raises(qpipe.ToolError, match="gcc cannot build the C"):
        build(target=standalone(), firmware={"compiler": "gcc"}, **INT8)


@pytest.mark.slow
def test_without_qemu_a_build_for_mve_says_so(build, cli, monkeypatch):
    monkeypatch.setattr(qemu, "PROGRAM", "no-such-qemu")
    report = build(target=standalone(M55), **INT8)
    assert (report.passed, fired(report)) == (True, {"firmware-mismatch"})
    assert "apt install qemu-system-arm" in finding(report, "firmware-mismatch").hint
    assert not build(target=standalone(M55, isa="dsp"), **INT8).findings
    assert "apt install qemu-system-arm" in cli("doctor").out


@needs_qemu
@pytest.mark.slow
def test_mve_code_runs_on_qemu(build):
    report = build(target=standalone(M55), **INT8)
    assert (report.findings, "QEMU" in report.provenance["instructions"]) == ([], True)


@pytest.mark.slow
def test_a_miscompiled_kernel_fails_the_build_and_is_named(build):
    """The host's build is right, so only the run of the machine code can tell."""
    tool("arm-none-eabi-gcc", "--version")
    script = f'#!/bin/sh\nexec arm-none-eabi-gcc -include {Path("fault.h").absolute()} "$@"\n'
    Path("fault.h").write_text(r'__asm__(".macro sxtb16 operands:vararg\n uxtb16 \\operands\n .endm");')
    Path("faulty-gcc").write_text(script)
    Path("faulty-gcc").chmod(0o755)
    report = build(target=standalone(), firmware={"compiler": "./faulty-gcc"}, **INT8)
    assert fired(report) == {"firmware-mismatch"}
    assert finding(report, "firmware-mismatch").origin.module == "0"
    assert not list(Path("build/model").glob("*.c"))


def test_the_self_test_notices_a_wrong_weight_and_a_wrong_kernel(build):
    folder = Path(build(target=standalone(), **INT8).folder)
    Path("main.c").write_text(SELF_TEST)
    assert run_on_the_host("main.c") == "0"
    for name, old, new, expected in (
        ("model.c", ">> shift >> 1;", ">> shift >> 2;", "-6"),
        ("model_weights.c", "{\n    ", "{\n    1 + ", "-5"),
    ):
        (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
        assert run_on_the_host("main.c") == expected


@pytest.mark.slow
def test_trace_and_the_page_show_each_layer_and_the_arena(spec, cli, browser):
    path = spec(target=standalone(clock="80MHz"), outputs=["html"], **INT8)
    metrics, traced = qpipe.build(path).metrics, cli("trace", path, "--json").json
    for key, whole in (("instructions", "instructions"), ("cycles", "cpu_cycles"), ("latency_ms", "latency_ms")):
        assert sum(x[key] or 0 for x in traced["layers"]) == pytest.approx(metrics[whole], rel=0.01)
    assert max(x["ram_bytes"] or 0 for x in traced["layers"]) == pytest.approx(metrics["arena_bytes"], abs=32)
    assert re.search(r"instructions +cycles +ms\n.*The arena of .*#+", cli("trace", path).out, re.DOTALL)
    page = browser("build/model/report.html")
    assert page.locator("svg.arena rect").count() == len(traced["arena"]) > 3
    assert "Latency, estimated" in page.inner_text(".cards")


def test_locks_diffs_and_folders(spec, cli):
    path = spec(target=standalone(), **INT8)
    first = qpipe.build(path, lock=True, out="first")
    assert rerun(qpipe.build(path, locked=True, out="second")) == []
    assert cli("diff", "first", "second", "--json").json["same_program"]
    assert first.sources.sha256 in path.with_suffix(".lock").read_text()
    assert cli("build", path, "--locked", "--set", "firmware.section=.flash").status == 3
    assert "holds" in cli("build", path, "--set", "name=other", "--out", "first").err

    qpipe.build(path, set={"target.runtime": "executorch"}, out="second")
    assert [file.name for file in Path("second").glob("model*")] == ["model.pte"]
    for limit, expected in (("flash_bytes:+10%", 1), ("total_ram_bytes:+1MiB", 0), ("instructions:+1%", 1)):
        assert cli("diff", "first", "second", "--fail-on", limit).status == expected

    Path("first/model.c").write_text("")
    assert "model.c has been changed" in cli("run", "first", path).err


@pytest.mark.slow
def test_a_sweep_compares_the_runtimes_by_their_flash(spec):
    axes = {"target.runtime": ["executorch", "standalone"]}
    Path("sweep.yaml").write_text(yaml.safe_dump({"qpipe": 1, "base": str(spec(target=M4, **INT8)), "axes": axes}))
    result = qpipe.sweep("sweep.yaml")
    assert (result.objectives, result.trials[1].pareto) == ({"sqnr_db": "max", "flash_bytes": "min"}, True)
    assert result.trials[1].sources.sha256 in Path(result.folder, "results.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("goal", "metric"), [("cycles", "cpu_cycles"), ("ram", "total_ram_bytes"), ("flash", "flash_bytes")]
)
def test_a_goal_goes_by_the_firmwares_figures(build, goal, metric):
    report = build(target=standalone(), goal=goal, **INT8)
    assert min(trial.figures[goal] for trial in report.search.trials) == report.metrics[metric]


@pytest.mark.slow
def test_the_users_runner_gets_the_sources(build):
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_api.h"\nint main(int count, char** words) {\n'
        '  if (model_init() || !fread(model_input_0(), MODEL_INPUT_0_BYTES, 1, fopen(words[1], "rb"))) return 1;\n'
        "  if (model_run()) return 1;\n"
        '  return !fwrite(model_output_0(), MODEL_OUTPUT_0_BYTES, 1, fopen(words[2], "wb"));\n}\n'
    )
    script = 'cc -I"$0" main.c "$0"/*.c -o main && ./main "$1" "$2-0.bin"'
    verify = {"command": ["sh", "-c", script, "{sources}", "{input0}", "{output}"], "samples": 2}
    report = build(target=standalone(), verify=verify, **INT8)
    assert (status(report, "lowering-mismatch"), report.metrics["runner_sqnr_db"] > 24) == ("passed", True)


@pytest.mark.slow
def test_cmake_links_two_programs_into_one_firmware(build):
    for name, keys in (("model", INT8), ("other", {"quantizer": "none"})):
        build("cases:small_softmax", standalone(), name=name, **keys)
    Path("main.c").write_text(
        '#include "model_api.h"\n#include "other_api.h"\n'
        "int main(void) { return model_init() || other_init() || model_self_test() || other_self_test(); }\n"
    )
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(firmware C)\nadd_executable(main main.c)\n"
        "include(build/model/model.cmake)\ninclude(build/other/other.cmake)\ninclude(build/other/other.cmake)\n"
        "target_link_libraries(main qpipe::model qpipe::other)\n"
    )
    output("cmake", "-B", "out")
    output("cmake", "--build", "out")
    output("out/main")


@pytest.mark.slow
def test_an_edited_kernel_is_generated_again(spec):
    copy = shutil.copytree(ROOT / "qpipe", Path("checkout/qpipe"))
    command = (
        "env",
        f"PYTHONPATH={copy.parent.absolute()}",
        sys.executable,
        "-m",
        "qpipe",
        "build",
        spec(target=standalone(), **INT8),
    )
    output(*command)
    template = copy / "worker/backends/standalone/kernels/windows/band.c.jinja"
    template.write_text(template.read_text().replace("row * stride_y - pad_y", "row * stride_y - pad_y + 1"))
    result = tool(*command)
    assert (result.returncode, "is wrong: " in result.stdout) == (1, True)
