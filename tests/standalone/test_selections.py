"""The kernels that sort and that suppress boxes, against PyTorch."""

import numpy as np
import pytest

from qpipe.worker.backends.standalone import comparison, operators
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Block, Graph, TosaTensor
from tests.standalone.support import M0, M4, WARNINGS, Compiled


def compiled(name, tensors, options, shape, core=M4):
    inputs = {key: TosaTensor(key, *described) for key, described in tensors.items()}
    build = TosaBuilder(Block("main", tuple(inputs), (), (), inputs), "t")
    result = build(operators.CUSTOM, list(inputs), shape, "int32", **operators.custom_attributes(name, inputs, options))
    return Compiled(Graph((Block("main", tuple(inputs), (result,), tuple(build.operators), build.tensors),)), core=core)


def fault(program, cases, core=M4):
    with program.emulator(core, None, *WARNINGS) as emulator:
        result = program.on(emulator, [comparison.Case("forward", [x.tobytes() for x in case]) for case in cases])
    assert result.fault or result.cases == len(cases)
    return result.fault


@pytest.mark.parametrize(
    ("dtype", "count", "is_largest"), [("fp32", 7, True), ("fp32", 40, False), ("int8", 1, True), ("int16", 39, False)]
)
def test_the_best_come_in_order_and_ties_by_their_places(dtype, count, is_largest):
    rows = np.random.default_rng(0).integers(-9, 9, (3, 40)).astype(dtype.replace("fp", "float"))
    if dtype == "fp32":
        rows[1, [3, 9, 20, 21]] = np.nan, np.inf, np.nan, -np.inf
    program = compiled(
        "top_indices", {"rows": ((3, 40), dtype)}, {"count": count, "is_largest": is_largest}, (3, count)
    )
    assert fault(program, [[rows], [np.sort(rows)], [np.sort(rows)[:, ::-1]]]) is None


def suppression(core=M4, limit=50, *, is_plain=False):
    tensors = {"boxes": ((50, 4), "fp32"), "scores": ((50,), "fp32")}
    tensors |= {} if is_plain else {"valid": ((50,), "bool"), "classes": ((50,), "int32")}
    cases = []
    for seed, share in enumerate((0.8, 0.8, 1, 0)):  # small whole numbers give many exact ties
        draw = np.random.default_rng(seed)
        boxes = np.float32(draw.integers(0, 6, (50, 2, 2)).cumsum(1).reshape(50, 4))
        own = boxes, np.float32(draw.integers(9, size=50)), draw.random(50) < share, np.int32(draw.integers(2, size=50))
        cases.append(own[: len(tensors)])
    return compiled("nms", tensors, {"threshold": 1 / 3, "limit": limit}, (limit,), core), cases


@pytest.mark.parametrize(("core", "limit", "is_plain"), [(M4, 50, False), (M0, 50, True), (M4, 4, True)])
def test_suppression_keeps_the_same_boxes(core, limit, is_plain):
    assert fault(*suppression(core, limit, is_plain=is_plain), core) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [("> threshold", "> 2 * threshold"), (" - shared;", ";"), ("classes[open[k]] == classes[best] && ", "classes && ")],
)
def test_a_planted_fault_in_suppression_is_found(old, new):
    program, cases = suppression()
    program.edit(old, new)
    assert "the kernel nms is wrong" in fault(program, cases).problem
