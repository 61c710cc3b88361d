"""The estimate of flash, against firmware that was linked with the same kernels."""

import json

import pytest

from qpipe import targets
from qpipe.facts import flash
from qpipe.facts.program import ProgramFacts
from qpipe.spec.target_section import TargetSpec
from tests.checks.stored import FOLDER, M55, U55

LINKED = [
    ("kernels", "cortex-m0plus", 65008),
    ("kernels", "cortex-m4", 66153),
    ("kernels", M55, 58189),
    ("state", "cortex-m0plus", 61336),
    ("state", "cortex-m4", 53001),
    ("state", M55, 48489),
    ("convolution_on_codes", M55, 75981),
    ("npu", U55, 26633),
    ("float_narrow", U55, 29441),
    ("split_delegate", U55, 32073),
    ("nothing_delegated", U55, 110301),
]
"""These are the bytes beyond the .pte and an empty program."""


def stored(name):
    return ProgramFacts.model_validate(json.loads((FOLDER / f"{name}.json").read_text())["ProgramFacts"])


def calling(*ops):
    program = stored("kernels")
    calls = [program.main.instructions[0].model_copy(update={"op": op}) for op in ops]
    return program.model_copy(update={"methods": [program.main.model_copy(update={"instructions": calls})]})


def code_bytes(program, target="cortex-m4", **keys):
    return flash.estimate(program, TargetSpec(name=target, **keys)) - program.bytes


@pytest.mark.parametrize(("name", "target", "linked"), LINKED)
def test_the_estimate_is_near_a_whole_link(name, target, linked):
    assert code_bytes(stored(name), target) == pytest.approx(linked, rel=0.11)


def test_a_backend_counts_once():
    program = stored("npu")
    twice = program.model_copy(update={"methods": [program.main] * 2})
    assert code_bytes(twice, U55) == code_bytes(program, U55) == pytest.approx(26633, rel=0.02)


def test_the_instruction_set_decides_and_not_the_core():
    program = stored("kernels")
    assert code_bytes(program, M55, isa="dsp") == code_bytes(program, "cortex-m4") != code_bytes(program, M55)


@pytest.mark.parametrize(
    ("ops", "added"),
    [
        (["aten::cat.out", "aten::cat.out"], 15968),
        (["aten::lgamma.out"], 8544),  # the median
        (["aten::sym_size.int", "executorch_prim::et_view.default"], 10608),
        (["mine::kernel.out"], 0),
    ],
)
def test_what_calls_add_to_the_runtime(ops, added):
    assert code_bytes(calling(*ops)) - code_bytes(calling()) == added


@pytest.mark.parametrize("target", ["portable", "xnnpack", "tosa-1.0+int"])
def test_only_a_microcontroller_has_an_estimate(target):
    assert flash.estimate(stored("state"), TargetSpec(name=target)) is None


def test_libraries_stay_hashable():
    assert len(set(targets.KERNEL_LIBRARIES)) == len(targets.KERNEL_LIBRARIES)
