"""Names that would collide in generated C."""

from pathlib import Path

import pytest

import qpipe
from qpipe.c_api import names
from qpipe.facts import Axis, Port
from qpipe.facts.signature import ProgramSignature
from tests.firmware.toolchain import HEADERS, OUT, STRICT, WARNINGS, output, run_on_the_host, tool
from tests.support import slow

MODEL = "interfaces:namesakes", "portable"


@pytest.mark.slow
def test_methods_keep_their_own_functions_and_sizes(build):
    widths = {"gain_set_method": 5, "gain_set": 3, "GAIN": 2, "gain": 6}
    build(*MODEL, methods={name: {"inputs": [{"shape": [1, x]}]} for name, x in widths.items()}, outputs=["c-api"])
    scopes = {
        "gain": "gain",
        "GAIN": "GAIN",
        "gain_set_method": "GAIN_SET_METHOD",
        "gain_set_method_method": "GAIN_SET_METHOD_METHOD",
    }
    calls = "".join(
        f"  model_{symbol}_set_input_0(x);\n  if (model_{symbol}_run()) return 1;\n"
        f'  printf("%u %g ", MODEL_{prefix}_INPUT_0_ELEMENTS, (double)model_{symbol}_output_0()[0]);\n'
        for symbol, prefix in scopes.items()
    )
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_api.h"\nint main(void) {\n  const float x[6] = {1};\n'
        f"  if (model_init() || model_self_test()) return 1;\n{calls}  return 0;\n}}\n"
    )
    assert run_on_the_host("main.c").split() == ["6", "2", "2", "3", "3", "4", "5", "5"]


def test_a_method_is_renamed_only_if_it_has_to_be():
    def port(method, size=None):
        varies = [Axis(axis=0, name=size, min=1, max=2)] if size else []
        return Port(name="x", shape=[2], dtype="float32", method=method, varies=varies)

    methods = ["forward", "level", "level_set", "level_get", "set_size"]
    signature = ProgramSignature(
        methods=methods, inputs=[port("forward", "run"), port("level_set")], outputs=[port("level"), port("level_get")]
    )
    symbols = [names.scopes("m", signature)[name].symbol for name in methods]
    assert symbols == ["m", "m_level", "m_level_set", "m_level_get_method", "m_set_size_method"]


@pytest.mark.slow
def test_sizes_that_differ_in_case_keep_their_own_bounds(build):
    shape = [{"name": "n", "min": 1, "max": 3}, {"name": "N", "min": 2, "max": 5}]
    build(*MODEL, methods={"gain": {"inputs": [{"shape": shape}]}}, outputs=["c-array"])
    Path("main.c").write_text(
        '#include "model.h"\n_Static_assert(MODEL_GAIN_SIZE_n_MAX == 3 && MODEL_GAIN_SIZE_N_MAX == 5, "");\n'
    )
    output("cc", *STRICT, f"-I{OUT}", "-fsyntax-only", "main.c")


@pytest.mark.parametrize(
    "name", ["sched", slow("alloca"), slow("endian"), slow("Locale"), slow("pthread_mutex"), slow("et")]
)
def test_a_program_hides_nothing_from_the_libraries(spec, name):
    qpipe.build(spec(*MODEL, name=name, outputs=["c-api"]), out="out")
    Path("main.cpp").write_text(f'#include <thread>\n#include "{name}_api.cpp"\n')
    output("c++", *HEADERS, *WARNINGS, "-Iout", "-fsyntax-only", "main.cpp")


def test_a_header_of_the_firmware_stays_in_reach_and_out_of_the_generated_files(spec):
    qpipe.build(spec(*MODEL, name="board", outputs=["c-api"]), out="out")
    Path("vendor").mkdir()
    Path("vendor/board.h").write_text("#ifndef WANTED\n#error\n#endif\nenum { kLeds = 2 };\n")
    Path("main.c").write_text('#define WANTED\n#include "board.h"\nint both[kLeds + BOARD_INPUT_COUNT];\n')
    Path("api.c").write_text('#include "board_api.h"\n')
    output("cc", *STRICT, "-Iout", "-Ivendor", "-fsyntax-only", "main.c", "api.c", "out/board.c")


@pytest.mark.parametrize("name", ["ethosu", "et-pal"])
def test_a_program_does_not_take_the_place_of_a_function_that_it_needs(spec, name):
    qpipe.build(spec(*MODEL, name=name, outputs=["c-api"]), out="out")
    assert f" {name.replace('-', '_')}_model_init(void);" in Path(f"out/{name}_api.h").read_text()


@pytest.mark.slow
def test_a_method_of_one_program_is_not_taken_for_another_program(build, spec):
    build(*MODEL, methods={"gain": {"inputs": [{"shape": [1, 4]}]}}, outputs=["c-array"])
    qpipe.build(spec(*MODEL, name="model-gain", outputs=["c-array"]), out="out")
    Path("main.c").write_text(f'#include "{OUT}/model.h"\n#include "out/model-gain.h"\n')
    assert "two programs have names that begin with model_gain" in tool("cc", "-fsyntax-only", "main.c").stderr
