"""What a whole program asks of its firmware, in a build and in `qpipe check`."""

from pathlib import Path

import pytest

import qpipe
from tests.support import finding

pytestmark = pytest.mark.slow


def test_a_call_that_overwrites_memory_is_refused_in_any_file(build):
    report = build("kernel_limits:cropping_deconvolution", "cortex-m4", fixes="none")
    assert 'enable the fix "transposed-padding"' in finding(report, "isa-contract").hint
    assert "writes past its output" in finding(qpipe.check(report.pte.path, "cortex-m4"), "isa-contract").why


def test_a_grouped_convolution_gets_the_bias_that_its_kernel_needs(build):
    assert not build("kernel_limits:grouped_without_bias").findings


@pytest.mark.parametrize(("disabled", "version"), [(["transposed-padding"], "8.0.0"), ([], "7.0.0")])
def test_the_least_version_of_cmsis_nn_is_stated(spec, cli, disabled, version):
    file = spec("kernel_limits:doubling_deconvolution", outputs="c-array", fixes={"disable": disabled})
    line = f"CMSIS-NN {version} or later"
    assert line in cli("build", file).out
    assert line in cli("check", "build/model/model.pte", "--target", "cortex-m55").out
    assert qpipe.build("model.yaml").requires == {"ExecuTorch": "1.5.0", "CMSIS-NN": version}
    assert f'#define MODEL_CMSIS_NN_MIN_VERSION "{version}"' in Path("build/model/model.h").read_text()
    assert f"set(MODEL_CMSIS_NN_MIN_VERSION {version})" in Path("build/model/model.cmake").read_text()
