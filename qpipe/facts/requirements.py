"""Finds the releases of each library that can run a program."""

from collections.abc import Iterator

from qpipe import targets
from qpipe.facts.program import Instruction, Method, ProgramFacts
from qpipe.targets import releases

EXECUTORCH = "ExecuTorch"
Release = tuple[int, ...]

NEW_KERNELS: dict[Release, tuple[str, ...]] = {
    (1, 3): ("aten::_adaptive_avg_pool2d.out", "aten::var_mean.correction_out"),
    (1, 4): tuple(f"executorch_prim::sym_{name}.Scalar" for name in ("int", "ite", "not")),
    (1, 6): (
        *("aten::_fft_r2c.out", "aten::_upsample_bicubic2d_aa.out", "aten::cummin.out"),
        *("aten::bucketize.Scalar_out", "aten::bucketize.Tensor_out"),
    ),
}
UNSIGNED_INPUT = "a uint8 input of the NPU"


def of(program: ProgramFacts) -> dict[str, str]:
    if program.firmware:
        return {}
    release, _ = executorch(program)
    needs = sorted((x.library, x.release) for call in program.instructions() for x in call.needs)
    others = {library: ".".join(map(str, least)) for library, least in needs if library != EXECUTORCH}
    return {EXECUTORCH: "{}.{}.0".format(*release)} | others


def executorch(program: ProgramFacts) -> tuple[Release, str]:
    """Returns the oldest release that will do, and what the one before it lacks."""
    needs = (need for method in program.methods for call in method.instructions for need in needs_of(call, method))
    return max([(releases.OLDEST, "the sizes of its allocators"), *needs], key=lambda need: need[0])


def too_new(program: ProgramFacts) -> tuple[Release, str] | None:
    """Returns the first release that no longer runs a program, if there is one, and what it has changed."""
    changes = (
        (release, f"{call.op} has the further argument {argument}")
        for call in program.instructions()
        for argument, release, is_given in _new_arguments(call)
        if not is_given
    )
    return min(changes, key=lambda change: change[0], default=None)


def _new_arguments(call: Instruction) -> Iterator[tuple[str, Release, bool]]:
    if call.tensors and (library := targets.kernel_library(call.op)):
        for argument, release in library.new_arguments.get(call.name, {}).items():
            yield argument, release, argument in call.tensors or argument in call.options


def needs_of(call: Instruction, method: Method) -> Iterator[tuple[Release, str]]:
    """Yields each feature of a call that not every release has, after the release that brought it."""
    yield from ((release, call.op) for release, kernels in NEW_KERNELS.items() if call.op in kernels)
    yield from ((x.release, x.feature) for x in call.needs if x.library == EXECUTORCH)
    yield from ((release, f"the argument {x} of {call.op}") for x, release, given in _new_arguments(call) if given)
    if call.delegate is not None:
        delegate = method.delegates[call.delegate]
        if delegate.npu and any(x.dtype == "uint8" for x in call.reads):
            yield (1, 3), UNSIGNED_INPUT
        if delegate.least_release:
            yield delegate.least_release, f"an operator within {delegate.backend}"
