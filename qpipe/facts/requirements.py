"""Finds the oldest release of each library that can run a program."""

from collections.abc import Iterator

from qpipe.facts.program import Instruction, Method, ProgramFacts

EXECUTORCH = "ExecuTorch"
Release = tuple[int, ...]

_OLDEST: Release = (1, 2)
"""Older runtimes take more from the method allocator than qpipe counts."""
NEW_KERNELS: dict[Release, tuple[str, ...]] = {
    (1, 3): ("aten::_adaptive_avg_pool2d.out", "aten::var_mean.correction_out"),
    (1, 4): tuple(f"executorch_prim::sym_{name}.Scalar" for name in ("int", "ite", "not")),
    (1, 6): (
        *("aten::_fft_r2c.out", "aten::_upsample_bicubic2d_aa.out", "aten::cummin.out"),
        *("aten::bucketize.Scalar_out", "aten::bucketize.Tensor_out"),
    ),
}


def of(program: ProgramFacts) -> dict[str, str]:
    if program.firmware:
        return {}
    release, _ = executorch(program)
    needs = sorted((x.library, x.release) for call in program.instructions() for x in call.needs)
    others = {library: ".".join(map(str, least)) for library, least in needs if library != EXECUTORCH}
    return {EXECUTORCH: "{}.{}.0".format(*release)} | others


def executorch(program: ProgramFacts) -> tuple[Release, str]:
    """Returns the oldest release that will do, and what the one before it lacks."""
    needs = (need for method in program.methods for call in method.instructions for need in _needs(call, method))
    return max([(_OLDEST, "the sizes of its allocators"), *needs], key=lambda need: need[0])


def _needs(call: Instruction, method: Method) -> Iterator[tuple[Release, str]]:
    yield from ((release, call.op) for release, kernels in NEW_KERNELS.items() if call.op in kernels)
    yield from ((x.release, x.feature) for x in call.needs if x.library == EXECUTORCH)
    if call.delegate is not None:
        delegate = method.delegates[call.delegate]
        if delegate.npu and any(x.dtype == "uint8" for x in call.reads):
            yield (1, 3), "a uint8 input of the NPU"
        if delegate.least_release:
            yield delegate.least_release, f"an operator within {delegate.backend}"
