"""The least release of each library that runs a program."""

from collections.abc import Iterator

from qpipe.facts import cmsis
from qpipe.facts.program import Instruction, Method, ProgramFacts
from qpipe.targets.cortex_m import CMSIS_NN

EXECUTORCH = "ExecuTorch"
Release = tuple[int, int]

_OLDEST: Release = (1, 2)
"""Before it, the runtime takes more from the method allocator than qpipe counts."""
NEW_KERNELS: dict[Release, tuple[str, ...]] = {
    (1, 3): ("aten::_adaptive_avg_pool2d.out", "aten::var_mean.correction_out"),
    (1, 4): (
        "cortex_m::quantized_activation.out",
        *(f"executorch_prim::sym_{name}.Scalar" for name in ("int", "ite", "not")),
    ),
    (1, 5): (
        *(f"cortex_m::quantized_{name}_nhwc.out" for name in ("conv2d", "depthwise_conv2d", "transpose_conv2d")),
        *(f"cortex_m::quantized_{name}.out" for name in ("avg_pool2d_nhwc", "max_pool2d_nhwc", "div")),
    ),
    (1, 6): (
        *("aten::_fft_r2c.out", "aten::_upsample_bicubic2d_aa.out", "aten::cummin.out"),
        *("aten::bucketize.Scalar_out", "aten::bucketize.Tensor_out"),
    ),
}
_NEW_ARGUMENTS: dict[tuple[str, str], Release] = {
    ("quantized_add", "activation_min"): (1, 3),
    ("quantized_avg_pool2d", "ceil_mode"): (1, 5),
}


def of(program: ProgramFacts) -> dict[str, str]:
    """By the name of the library."""
    release, _ = executorch(program)
    return {EXECUTORCH: "{}.{}.0".format(*release)} | cmsis.requirements(program)


def executorch(program: ProgramFacts) -> tuple[Release, str]:
    """The least release, and what the one before it lacks."""
    needs = (need for method in program.methods for step in method.instructions for need in _needs(step, method))
    return max([(_OLDEST, "the sizes of its allocators"), *needs], key=lambda need: need[0])


def _needs(step: Instruction, method: Method) -> Iterator[tuple[Release, str]]:
    yield from ((release, step.op) for release, kernels in NEW_KERNELS.items() if step.op in kernels)
    if CMSIS_NN.has(step.op) and step.tensors:
        yield from _cortex_m_needs(step)
    if step.delegate is not None:
        delegate = method.delegates[step.delegate]
        if delegate.npu_product is not None and any(x.dtype == "uint8" for x in step.reads):
            yield (1, 3), "a uint8 input of the NPU"
        if delegate.least_release:
            yield delegate.least_release, f"an operator within {delegate.backend}"


def _cortex_m_needs(step: Instruction) -> Iterator[tuple[Release, str]]:
    for (kernel, argument), release in _NEW_ARGUMENTS.items():
        if step.name == kernel and argument in step.options:
            yield release, f"the argument {argument} of {step.op}"
    if "scratch" in step.tensors:
        yield (1, 4), f"the argument scratch of {step.op}"
    if step.converts and any(x.dtype == "int16" for x in step.tensors.values()):
        yield (1, 3), f"int16 in {step.op}"
    if step.name == "pad" and len(step.reads[0].shape) == 4:  # 1.2 takes the amounts in another order, and says nothing
        yield (1, 3), f"four axes in {step.op}"
    if "conv2d" in step.name and len(step.options["padding"]) == 4:
        yield (1, 6), f"four amounts of padding in {step.op}"
