"""Each package follows its format, and is a whole program by itself."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe.host import qemu
from tests.firmware.toolchain import STRICT, WARNINGS, output, tool
from tests.packages import formats
from tests.packages.formats import FORMATS
from tests.standalone.support import M55, needs_qemu, standalone
from tests.support import ROOT, rerun

pytestmark = pytest.mark.slow

GCC = "arm-none-eabi-gcc"
FOR_M4 = ["-mcpu=cortex-m4", "-mthumb"]
FOR_M55 = ["-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard"]
PLAIN = {"target": standalone(), "quantizer": {"io": "int8"}, "outputs": list(FORMATS)}
SEPARATE = {"firmware": {"weights": "separate"}}
DRIVER = ROOT / "qpipe" / "worker" / "backends" / "ethos_u" / "firmware" / "stand_in"
ODD_NAME = 'Wake wörd <"&"> $(v2); 100% of a name that is too long'
ODD = "wake_word_v2_100_of_a_name_that_is_too_long"
BOTH = f"""
#include <stdio.h>
#include "model_api.h"
#include "{ODD}_api.h"

int main(void) {{
  const int status = model_init() || {ODD}_init();
  printf("%d %d %d", status, model_self_test(), {ODD}_self_test());
  return 0;
}}
"""


@pytest.fixture
def plain(build):
    return Path(build(**PLAIN).folder)


@pytest.fixture
def odd(build):
    """It has a float layer that needs libm, kernels for MVE, and a name that no format takes as it is."""
    floats = {"overrides": [{"op": "sigmoid", "scheme": "float"}]}
    keys = PLAIN | {"target": standalone(M55), "quantizer": floats, "name": ODD_NAME}
    return Path(build("cases:scalar_gate", file="odd.yaml", **keys).folder)


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def packages(folder):
    return {name: data for name, data in contents(folder).items() if "/" in name}


def unpack(kind, *folders):
    """Leaves nothing of the builds, so that a package cannot lean on the files beside it."""
    found = [FORMATS[kind](folder, f"unpacked-{at}") for at, folder in enumerate(folders)]
    for package, folder in zip(found, folders, strict=True):
        program = {x.name: x.read_bytes() for x in folder.glob("*.[ch]")}
        assert program.items() <= contents(package.root / "src").items()
        shutil.rmtree(folder)
    return found


@needs_qemu
@pytest.mark.parametrize("kind", FORMATS)
def test_two_models_run_in_one_firmware_from_their_packages_alone(kind, plain, odd):
    first, second = unpack(kind, plain, odd)
    assert (first.name, len(second.name)) == ("qpipe_model", 32)
    Path("main.c").write_text(BOTH)
    compiled = tool(GCC, *FOR_M55, "-std=c99", *STRICT, "-Os", "-c", *second.arguments)
    assert (compiled.returncode, compiled.stderr) == (0, "")

    linker = "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", ROOT / "recipes" / "standalone" / "board.c"
    output(GCC, *FOR_M4, *WARNINGS, "-Os", *linker, "main.c", *first.arguments, *second.arguments, "-lm", "-o", "main")
    machine = "-machine", "mps2-an386", "-display", "none", "-semihosting"
    assert output(qemu.PROGRAM, *machine, "-kernel", "main") == "0 0 0"


def test_zephyr_modules_build_for_speed_and_ask_for_what_they_need(plain, odd):
    tool(GCC, "--version")
    modules = unpack("zephyr", plain, odd)
    commands = formats.build_modules(modules, BOTH, [*FOR_M55, *WARNINGS]).splitlines()
    of_modules = [line for line in commands if " -c " in line and "/unpacked-" in line.split()[-1]]
    assert len(of_modules) == sum(len(module.sources) for module in modules)
    assert all("-Os -ffreestanding -O2" in line for line in of_modules)
    needs = "select REQUIRES_FULL_LIBC", "imply FPU", "depends on ETHOS_U"
    asked = [[need for need in needs if need in (module.root / "Kconfig").read_text()] for module in modules]
    assert asked == [[], ["select REQUIRES_FULL_LIBC", "imply FPU"]]


def test_the_arduino_example_prints_what_qpipe_run_gives(plain, cli):
    np.save("zeros.npy", np.zeros((1, 3, 8, 8), np.float32))
    (expected,) = cli("run", plain, "zeros.npy", "--json").json["outputs"].values()
    (library,) = unpack("arduino", plain)
    output("arm-none-eabi-g++", *FOR_M4, *WARNINGS, "-Os", *formats.sketch_arguments(library))
    output("c++", *WARNINGS, *formats.sketch_arguments(library), "-o", "sketch.o")
    output("cc", "sketch.o", *library.arguments, "-o", "sketch")
    printed = output("./sketch").splitlines()[1].split()[1:]
    assert list(map(float, printed)) == pytest.approx(np.ravel(expected), abs=1e-4)

    narrow = tool("cc", "-U__INT_MAX__", "-D__INT_MAX__=32767", "-fsyntax-only", *library.arguments)
    assert "model needs a 32-bit int" in narrow.stderr


def test_the_arduino_example_asks_for_the_address_of_separate_weights(build):
    (library,) = unpack("arduino", Path(build(**PLAIN, **SEPARATE).folder))

    def printed():
        output("c++", *WARNINGS, *formats.sketch_arguments(library), "-o", "sketch.o")
        output("cc", "sketch.o", *library.arguments, "-o", "sketch")
        return output("./sketch")

    assert printed().startswith("Set weightsAddress")
    sketch, weights = next(library.root.rglob("*.ino")), (library.root / "extras" / "model_weights.bin").read_bytes()
    flash = f"alignas(16) const unsigned char flash[] = {{{', '.join(map(str, weights))}}};\n"
    sketch.write_text(flash + sketch.read_text().replace("= nullptr", "= flash"))
    assert "output:" in printed()


@needs_qemu
@pytest.mark.parametrize("kind", FORMATS)
def test_a_package_for_an_npu_has_its_weights_and_needs_only_the_driver(kind, build):
    folder = Path(build(**PLAIN | SEPARATE | {"target": standalone("ethos-u55-128")}).folder)
    weights = (folder / "model_weights.bin").read_bytes()
    (package,) = unpack(kind, folder)
    assert [x.read_bytes() for x in package.root.rglob("*.bin")] == [weights]
    output(
        GCC, *FOR_M55, "-std=c99", *STRICT, "-Os", f"-I{DRIVER}", "-nostdlib", "-r", *package.arguments, "-o", "all.o"
    )
    needed = output("arm-none-eabi-nm", "--undefined-only", "all.o").split()[1::2]
    assert "ethosu_invoke_v3" in needed and all(name.startswith(("ethosu_", "mem", "__aeabi_")) for name in needed)
    if kind == "arduino":
        output("arm-none-eabi-g++", *FOR_M55, *WARNINGS, *formats.sketch_arguments(package), "-o", "sketch.o")
        assert "U setUpNpu()" in output("arm-none-eabi-nm", "--demangle", "sketch.o")
    elif kind == "zephyr":
        assert "\tdepends on ETHOS_U || ARM_ETHOS_U\n" in (package.root / "Kconfig").read_text()
    else:
        assert 'Cgroup="NPU Support" Csub="Ethos-U Driver"' in next(package.root.glob("*.pdsc")).read_text()


def test_packages_are_reproducible_and_leave_the_program_as_it_is(spec, cli, monkeypatch):
    path = spec(**PLAIN)
    report = qpipe.build(path, lock=True, out="first")
    assert {name.partition("/")[0] for name in packages("first")} == set(FORMATS)
    assert set(packages("first")) <= set(report.files)
    assert not any("/" in name for name in report.sources.files)

    monkeypatch.setattr("time.localtime", lambda *_: (2001, 2, 3, 4, 5, 6, 0, 0, 0))
    assert rerun(qpipe.build(path, locked=True, out="some/other")) == []
    assert packages("some/other") == packages("first")
    assert rerun(qpipe.build(path, locked=True, set={"outputs": []}, out="bare")) == []
    assert cli("diff", "first", "bare", "--json").json["same_program"]


def test_a_folder_loses_the_packages_of_the_last_build_but_never_a_users_file(spec):
    path = spec(**PLAIN)
    qpipe.build(path, out="out")
    before = packages("out")
    assert not qpipe.build(path, set={"checks.budget.flash": 1}, out="out").passed
    assert {name: data for name, data in packages("out").items() if not name.startswith("rejected/")} == before
    assert not any(x.is_dir() for x in Path("out/rejected").iterdir())

    Path("out/zephyr/Kconfig").write_text("mine")
    with pytest.raises(qpipe.UsageError, match="Kconfig has been changed"):
        qpipe.build(path, out="out")
    qpipe.build(path, set={"outputs": ["arduino"]}, out="out")
    assert set(packages("out")) == {"arduino/qpipe_model.zip", "zephyr/Kconfig"}
    assert {str(x) for x in Path("out").rglob("*") if x.is_dir()} == {"out/arduino", "out/zephyr"}
