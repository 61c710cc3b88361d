"""A program names the least ExecuTorch that runs it, and firmware with an older one does not build."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from qpipe.facts import requirements
from qpipe.worker.backends.cortex_m import contract
from qpipe.worker.pte import contents, kernels
from qpipe.worker.pte.file import Pte
from tests.firmware.toolchain import HEADERS, OUT, WHEEL, output, tool
from tests.support import slow


@pytest.mark.parametrize(
    ("model", "target", "keys", "release"),
    [
        ("cases:plain_cnn", "cortex-m55", {}, "1.5.0"),
        slow("cases:plain_cnn", "ethos-u55-128", {}, "1.2.0"),
        slow("cases:plain_cnn", "ethos-u55-128", {"quantizer": {"io": "uint8"}}, "1.3.0"),
        slow("stateful:assigned", "cortex-m4", {}, "1.4.0"),
        slow("optimizable:padded_picture", "cortex-m55", {}, "1.6.0"),
        slow("interfaces:resize_between_layers", "portable", {}, "1.6.0"),
    ],
)
def test_the_report_and_the_header_name_it(build, model, target, keys, release):
    assert build(model, target, outputs=["c-array"], **keys).requires["ExecuTorch"] == release
    assert f'#define MODEL_EXECUTORCH_MIN_VERSION "{release}"' in (OUT / "model.h").read_text()


@pytest.mark.parametrize(("approximate", "release"), [("none", "1.2.0"), ("tanh", "1.6.0")])
def test_a_node_within_xnnpack_counts(approximate, release):
    exported = torch.export.export(torch.nn.GELU(approximate), (torch.rand(4),))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
    assert requirements.of(contents.describe(Pte(lowered.buffer))) == {"ExecuTorch": release}


def test_the_table_reaches_the_installed_release():
    """With a new one, compare its kernels with the last one's, and look for those that take temporary memory."""
    assert version("executorch").startswith("{}.{}.".format(*max(requirements.NEW_KERNELS)))
    listed = {op for ops in requirements.NEW_KERNELS.values() for op in ops if not op.startswith("executorch_prim")}
    assert listed | {f"cortex_m::{name}.out" for name in contract.NEW_KERNELS} <= kernels.on_device()


@pytest.mark.slow
def test_the_interface_does_not_compile_with_older_headers(build):
    build(outputs=["c-api"])
    name = "executorch/runtime/executor/program.h"
    (older := Path("older", name)).parent.mkdir(parents=True)
    older.write_text(re.sub("kMaxSupportedSchemaVersion", "kOther", (WHEEL / "include" / name).read_text()))
    command = "c++", "-Iolder", *HEADERS, "-fsyntax-only", OUT / "model_api.cpp"
    assert "qpipe: model needs ExecuTorch 1.5 or later, for cortex_m::quantized_" in tool(*command).stderr
    output(*command, "-DQPIPE_ANY_EXECUTORCH")
