"""What kernels take from the temporary allocator, against the runtime in ExecuTorch's wheel."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge

from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte
from tests.firmware.calls import called_from_c
from tests.firmware.toolchain import HEADERS, HERE, KERNELS, OUT, RUNTIME, output
from tests.passes.support import Function
from tests.support import fired, run, slow, zoo

resized = zoo("interfaces").resized


def instructions(function, x, **keywords):
    exported = torch.export.export(Function(function, []), (x,), **keywords)
    edge = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    Path("program.pte").write_bytes(edge.to_executorch().buffer)
    return contents.describe(Pte(Path("program.pte").read_bytes())).main.instructions


def test_each_kernel_gets_what_it_takes_and_little_more():
    draw = random.Random(0)
    sizes = [(draw.choice([1, 23, draw.randint(2, 60)]), draw.choice([1, 17, draw.randint(2, 60)])) for _ in range(12)]

    def function(x):
        types = x, x.double(), x.half(), x.to(torch.uint8)
        results = [resized(types[at % 4], size, align_corners=at % 3 == 0) for at, size in enumerate(sizes)]
        results += [resized(x, scale_factor=factors) for factors in ((0.3, 0.21), (2.5, 0.5), (1.01, 1.0))]
        bilinear = torch.nn.functional.interpolate(x, (5, 4), mode="bilinear", antialias=True)
        return *results, bilinear, *x.topk(2, 2), *x.cummin(1), x.softmax(-1), x.var(2)

    counted = np.array([step.temporary_bytes for step in instructions(function, torch.rand(1, 2, 23, 17))])
    output("c++", *HEADERS, HERE / "temporary.cpp", "-o", "temporary", *RUNTIME, *KERNELS)
    taken = np.array(output("./temporary", "program.pte").split(), int)
    assert np.count_nonzero(taken) > 10
    assert (taken <= counted).all()
    assert counted.sum() < 1.2 * taken.sum()


def test_sizes_that_vary_get_the_most_that_any_of_them_takes():
    def taken(height, **keywords):
        steps = instructions(
            lambda x: resized(x, (x.shape[2] - 2, 4), align_corners=True), torch.rand(1, 1, height, 9), **keywords
        )
        return max(step.temporary_bytes for step in steps)

    bound = taken(5, dynamic_shapes=[{2: torch.export.Dim("height", min=4, max=6)}])
    assert max(map(taken, (4, 5, 6))) <= bound


@pytest.mark.parametrize(("shape", "expected"), [((130, 6), 130 * 8), ((128, 300), 0)])
def test_the_portable_fft_takes_a_long_line(shape, expected):
    """The host's own takes none, so this follows the source of the portable one."""
    steps = instructions(lambda x: torch.view_as_real(torch.fft.rfft2(x)), torch.rand(shape))
    assert max(step.temporary_bytes for step in steps) == expected


@pytest.mark.parametrize(
    ("target", "keys"), [slow("portable", {}), slow("ethos-u55-128", {"firmware": {"overlay": True}})]
)
def test_the_c_interface_has_room_for_it(build, target, keys):
    report = build("interfaces:resize_between_layers", target, outputs=["c-api"], **keys)
    assert not fired(report, "error")
    x = np.random.default_rng(0).standard_normal((1, 1, 2, 16, 20), np.float32)
    np.testing.assert_array_equal(called_from_c(report, [("forward", [x])]), run(report, [x])[0].ravel())


@pytest.mark.slow
def test_the_report_counts_it(build):
    report = build("interfaces:long_ranking", "portable", outputs=["c-array"])
    assert "aten::topk.values" in report.operators
    assert report.metrics["runtime_ram_bytes"] > 400 * 16
    assert f"#define MODEL_TEMP_USED_SIZE {400 * 16}u" in (OUT / "model.h").read_text()
