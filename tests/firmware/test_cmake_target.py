"""The target `qpipe::<name>`."""

import shutil
from pathlib import Path

import pytest

import qpipe
from tests.firmware.toolchain import HERE, WHEEL, output, tool

pytestmark = pytest.mark.slow

ADD_EXECUTORCH = "set(MORE_LIBRARIES cortex_m_kernels)\nadd_subdirectory(executorch)"


@pytest.fixture
def program(spec):
    """Builds one, and gives its operators."""

    def build(name, *arguments, folder=None, outputs=("c-array",)):
        return set(qpipe.build(spec(*arguments, name=name, outputs=list(outputs)), out=folder or name).operators)

    return build


def configure(*lines):
    """CMake's complaints."""
    if not (source := Path("executorch")).exists():
        source.mkdir()
        shutil.copy(HERE / "stand_in.cmake", source / "CMakeLists.txt")
        (source / "nothing.c").touch()
        for folder in ("kernels", "backends"):
            (source / folder).symlink_to(WHEEL / folder)
    Path("main.c").touch()
    Path("CMakeLists.txt").write_text("\n".join(("cmake_minimum_required(VERSION 3.19)", *lines, "")))
    shutil.rmtree("cmake", ignore_errors=True)
    return " ".join(tool("cmake", "-S", ".", "-B", "cmake").stderr.split())


def firmware(name, *programs):
    return (
        f"add_executable({name} main.c)\n"
        f"target_link_libraries({name} PRIVATE {' '.join(f'qpipe::{x}' for x in programs)})\n"
        f'file(GENERATE OUTPUT {name}.txt CONTENT "$<TARGET_PROPERTY:{name},COMPILE_DEFINITIONS>")'
    )


def registered(name):
    return sorted(entry.partition("=")[0] for entry in Path(f"cmake/{name}.txt").read_text().split(";"))


def test_two_programs_run_in_one_executable_on_the_wheel(program):
    program("first", "cases:plain_cnn", "xnnpack", outputs=["c-api"])
    program("second", "cases:running_state", "portable", outputs=["c-api"])
    Path("main.c").write_text(
        '#include "first_api.h"\n#include "second_api.h"\n'
        "int main(void) { return first_init() || second_init() || first_self_test() || second_self_test(); }\n"
    )
    includes = "include(first/first.cmake)", "include(second/second.cmake)"
    wheel = f'find_package(executorch REQUIRED PATHS "{WHEEL}" NO_DEFAULT_PATH)'
    assert configure("project(app C CXX)", *includes, wheel, firmware("app", "first", "second")) == ""
    output("cmake", "--build", "cmake")
    output("cmake/app")


def test_each_firmware_registers_the_kernels_of_its_own_programs_once(program):
    cnn, state = program("cnn", "cases:plain_cnn"), program("state", "cases:running_state")
    program("unused", "faults:every_kernel")
    assert all((cnn - state, state - cnn, cnn & state))
    complaints = configure(
        *("include(cnn/cnn.cmake)", "project(app C)", ADD_EXECUTORCH, "include(state/state.cmake)"),
        *("include(cnn/cnn.cmake)", "include(unused/unused.cmake)"),
        *(firmware("one", "cnn"), firmware("other", "state"), firmware("both", "cnn", "state")),
    )
    assert complaints == ""
    assert list(map(registered, ("one", "other", "both"))) == [sorted(cnn), sorted(state), sorted(cnn | state)]
    assert set(Path("cmake/registry.txt").read_text().split(";")) == {*cnn, *state, "executorch_prim::et_view.default"}


def test_a_project_that_uses_only_the_variables_is_left_alone(program):
    program("cnn", "cases:plain_cnn")
    start = "project(app C)", "include(cnn/cnn.cmake)", "add_executable(cnn main.c ${CNN_SOURCES})"
    assert configure(*start) == configure(*start, ADD_EXECUTORCH) == ""
    assert not Path("cmake/registry.txt").exists()


def test_what_is_missing_is_named(program):
    program("cnn", "cases:plain_cnn")
    program("cnn", "cases:plain_cnn", folder="namesake")
    start = "project(app C)", "include(cnn/cnn.cmake)", firmware("app", "cnn")
    assert "qpipe::cnn needs ExecuTorch. Add its source" in configure(*start)
    assert "Turn on EXECUTORCH_BUILD_CORTEX_M" in configure(*start, "add_subdirectory(executorch)")
    assert "and MAX_KERNEL_NUM is 2" in configure(*start, "set(MAX_KERNEL_NUM 2)", ADD_EXECUTORCH)
    assert "the name of several programs" in configure(*start, "include(namesake/cnn.cmake)", ADD_EXECUTORCH)
    Path("executorch/backends").unlink()
    (older := Path("executorch/backends/cortex_m/ops/operators.yaml")).parent.mkdir(parents=True)
    older.write_text((WHEEL / older.relative_to("executorch")).read_text().replace("_nhwc", ""))
    assert "this ExecuTorch has no kernel for cortex_m::quantized_" in configure(*start, ADD_EXECUTORCH)


def test_an_older_executorch_is_refused(program):
    program("cnn", "cases:plain_cnn")
    start = "project(app C)", "include(cnn/cnn.cmake)", firmware("app", "cnn"), ADD_EXECUTORCH
    assert configure(*start) == ""
    Path("executorch/version.txt").write_text("1.5.0a0\n")
    assert configure(*start) == ""
    Path("executorch/version.txt").write_text("1.4.1\n")
    assert "qpipe::cnn needs ExecuTorch 1.5 or later, for cortex_m::quantized_" in configure(*start)
    assert configure(*start, "set(QPIPE_ANY_EXECUTORCH ON)") == ""


def test_a_program_for_an_older_executorch_refuses_one_that_has_changed_its_kernels(program):
    program("cnn", "cases:plain_cnn", {"name": "cortex-m55", "runtime": "executorch-1.3"})
    start = "project(app C)", "include(cnn/cnn.cmake)", firmware("app", "cnn"), ADD_EXECUTORCH
    assert configure(*start) == ""
    Path("executorch/version.txt").write_text("1.3.1\n")
    assert configure(*start) == ""
    Path("executorch/version.txt").write_text("1.4.0a0\n")
    assert "qpipe::cnn needs an ExecuTorch before 1.4, where cortex_m::quantized_conv2d.out has" in configure(*start)
