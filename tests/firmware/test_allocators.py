"""The sizes that qpipe computes for the allocators, against the runtime in ExecuTorch's wheel."""

from pathlib import Path

import pytest

from qpipe.worker.pte import allocators, contents
from qpipe.worker.pte.file import Pte
from tests.firmware.toolchain import CORES, HEADERS, HERE, RUNTIME, XNNPACK, output
from tests.support import PTE, slow

OUT_OF_MEMORY = 0x21
TYPES = {
    "value": "EValue",
    "int64": "int64_t",
    "int32": "etensor::TensorImpl::StridesType",
    "pointer": "etensor::Tensor",
    "span": "Span<EValue*>",
    "optional_tensor": "std::optional<etensor::Tensor>",
    "boxed_list": "BoxedEvalueList<int64_t>",
    "compile_spec": "CompileSpec",
    "tensor_meta": "TensorMeta",
    "tensor_impl": "etensor::TensorImpl",
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Gives the runtime's error, and how much of the method allocator it used."""
    loader = tmp_path_factory.mktemp("loader") / "load"
    output("c++", *HEADERS, HERE / "load.cpp", "-o", loader, *RUNTIME, *XNNPACK)

    def run(file, program, method, temporary):
        names = *program.operators, *(delegate.backend for delegate in program.delegates)
        return tuple(map(int, output(loader, file, method, temporary, *names).split()))

    return run


def read(file):
    return contents.describe(Pte(Path(file).read_bytes()))


@pytest.mark.parametrize("name", ["convnet_m4_1.6.0_ok", "relucat_m55_1.6.0_ok", "relucat_tosa_1.6.0_ok"])
def test_a_byte_less_of_either_does_not_load(load, name):
    program = read(file := PTE / f"{name}.pte")
    method, temporary = program.allocators(64).method, program.allocators(64).announced
    assert load(file, program, method, temporary) == (0, method)
    assert load(file, program, method - 1, temporary)[0] == OUT_OF_MEMORY
    assert load(file, program, method, temporary - 1)[0] == OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("model", "target"),
    [
        slow("faults:every_kernel", "cortex-m55"),
        slow("cases:running_state", "cortex-m55"),
        slow("cases:plain_cnn", "xnnpack"),
        slow("faults:every_kind_of_value", "portable"),
    ],
)
def test_every_kind_of_value_is_counted(load, build, model, target):
    program = read(file := build(model, target).pte.path)
    sizes = program.allocators(64)
    assert load(file, program, sizes.method, sizes.announced) == (0, sizes.method)


@pytest.mark.parametrize(
    ("word", "compiler"), [(8, ["c++"]), (4, ["arm-none-eabi-g++", *CORES["cortex-m0plus"]])], ids=["64", "32"]
)
def test_the_types_are_as_large_as_the_headers_make_them(word, compiler):
    known = vars(allocators.Types(word))
    Path("sizes.cpp").write_text(
        "#include <executorch/runtime/backend/interface.h>\n#include <executorch/runtime/kernel/operator_registry.h>\n"
        "using namespace executorch::runtime;\n"
        + "".join(
            f"static_assert(sizeof({cpp}) == {known[name].size} && alignof({cpp}) == {known[name].alignment});\n"
            for name, cpp in TYPES.items()
        )
    )
    output(*compiler, *HEADERS, "-fsyntax-only", "sizes.cpp")


def test_the_digits_need_what_was_measured_on_a_cortex_m55(digits, cli):
    measured = "--set", "target=cortex-m55", "--set", "fixes=none"
    result = cli("build", digits, *measured, "--json")
    metrics = result.json["metrics"]
    sizes = read(result.json["pte"]["path"]).allocators(32)
    assert (sizes.method, sizes.temporary, sizes.announced) == (2364, 240, 420)
    assert [metrics[f"{part}ram_bytes"] for part in ("", "runtime_", "total_")] == [1792, 2604, 4396]
    summary = cli("build", digits, *measured).out
    assert "4.3 KiB: 1.8 KiB for tensors, 2.5 KiB for the runtime" in summary
